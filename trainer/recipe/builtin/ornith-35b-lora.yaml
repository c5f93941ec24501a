# A summarisation adapter for Ornith-1.0-35B (Qwen3.5 MoE), on several GPUs.
name: ornith-35b-lora
model:
  name: ornith-ai/Ornith-1.0-35B
adapter:
  dropout: 0.05
  targets: [attention, mlp]         # attention includes the linear-attention layers, 30 of this model's 40
data:
  train: data/train.jsonl
  eval: data/test.jsonl
training:
  epochs: 3
  weight_decay: 0.01
execution:
  strategy: fsdp
output:
  eval_every: 100
  save_every: 100
