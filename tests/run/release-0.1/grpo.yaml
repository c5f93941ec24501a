name: grpo
model: {name: model}
adapter: {rank: 2}
objective: {type: grpo, rewards: ["trainer.generation.noise:noise"], samples: 4, max_new_tokens: 6, beta: 0.04}
data: {train: prompts.jsonl}
training: {max_steps: 4, batch_size: 2, learning_rate: 1e-2, warmup: 1, schedule: constant}
output: {dir: grpo}
