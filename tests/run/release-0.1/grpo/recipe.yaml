name: grpo
plugins: []
model:
  name: /srv/release-0.1/model
  revision: null
  dtype: auto
  quantization: none
  trust_remote_code: false
  add_tokens: []
  special_tokens: {}
adapter:
  type: lora
  rank: 2
  alpha: 32.0
  dropout: 0.0
  rslora: false
  targets:
  - attention
  - mlp
  missing_targets: error
  layers: null
  train_modules: []
  train_only: []
  start_from: null
objective:
  type: grpo
  rewards:
  - name: trainer.generation.noise:noise
    weight: 1.0
    options: {}
    label: null
  samples: 4
  max_new_tokens: 6
  temperature: 1.0
  beta: 0.04
  scale_rewards: true
  mask_truncated: false
  sampler: trainer
data:
  train: /srv/release-0.1/prompts.jsonl
  eval: null
  eval_fraction: 0.0
  eval_rows: null
  config: null
  files: null
  split: train
  eval_split: null
  revision: null
  columns: {}
  system: null
  prompt_format: null
  response_format: null
  ignore: []
  prompt_fallbacks: null
  other_columns: null
  message_keys: null
  roles: null
  transform: null
  text_unit: line
  chat_template: auto
  template_arguments: {}
  template_date: null
  train_on: assistant
  max_length: 4096
  min_length: null
  max_prompt_length: null
  overlong: truncate
  on_bad_row: error
  on_changed_tokens: error
  max_examples: null
  deduplicate: false
  shuffle: true
training:
  epochs: 1.0
  max_steps: 4
  batch_size: 2
  batch_size_per_rank: null
  batch_tokens: null
  batch_tokens_per_rank: null
  optimizer: adamw
  betas:
  - 0.9
  - 0.999
  epsilon: 1.0e-08
  learning_rate: 0.01
  min_learning_rate: 0.0
  schedule: constant
  warmup: 1
  decay: 0.1
  decay_shape: cosine
  weight_decay: 0.0
  max_grad_norm: 1.0
  max_loss: null
  max_loss_patience: 3
  seed: 42
evaluation:
  metrics: []
  rows: 64
  max_new_tokens: null
  best: null
  higher_is_better: null
  patience: null
execution:
  strategy: auto
  micro_batch_tokens: auto
  share_prefixes: true
  recompute: auto
  offload: auto
  tile_tokens: auto
  attention: auto
  deepspeed_config: null
  deterministic: false
  timeout_seconds: 600.0
  vllm_url: null
output:
  dir: grpo
  log_every: 10
  eval_every: 500
  save_every: 500
  save_minutes: 30.0
  keep: 3
  trackers: []
  tracker_project: null
  tracker_entity: null
  tracker_run: null
  hub_repo: null
  hub_private: true
  remote: null
