name: by-name
model: {name: model, quantization: nf4}
adapter: {rank: 2, targets: [mlp]}
data: {train: train.jsonl, eval: eval.jsonl}
training: {max_steps: 4, batch_size: 4, learning_rate: 1e-2, warmup: 0}
output: {dir: run}
