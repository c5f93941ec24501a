# Teach SmolLM2-135M to call tools, in a few minutes on a laptop.
name: quickstart
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sample:tool-calls          # generated conversations that ship with the package
  eval: sample:tool-calls-held-out
training:
  learning_rate: 1e-3
  warmup: 0
output:
  log_every: 1
