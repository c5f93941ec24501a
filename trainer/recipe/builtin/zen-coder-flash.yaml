# An agentic coding model: LoRA on GLM-4.7-Flash at 32k tokens, on 8×H200.
name: zen-coder-flash
model:
  name: zai-org/GLM-4.7-Flash       # in bf16; zen-coder-flash-qlora is the 4-bit variant
adapter:
  rank: 64
  alpha: 128
  dropout: 0.05
  targets: [attention, mlp]         # mlp is the dense layer and the shared experts; add `experts` for the routed ones
data:
  train: hanzoai/zen-agentic-dataset-private    # needs HF_TOKEN
  eval_fraction: 0.01
  max_length: 32768                 # most conversations are longer, and are split; see also zen-coder-flash-long
training:
  epochs: 3
  batch_size: 128
  learning_rate: 2e-5
  weight_decay: 0.01
execution:
  strategy: zero3
output:
  keep: 5
  trackers: [wandb, tensorboard]    # wandb only with WANDB_API_KEY
  # hub_repo: zenlm/zen-coder-flash
