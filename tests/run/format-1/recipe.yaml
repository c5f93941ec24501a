name: format-1
model: {name: model}
adapter: {rank: 2}
data: {train: train.jsonl, eval: eval.jsonl}
training: {epochs: 2, batch_size: 4, learning_rate: 1e-2, warmup: 0, weight_decay: 0.01}
execution: {micro_batch_tokens: 64}
output: {dir: run}
