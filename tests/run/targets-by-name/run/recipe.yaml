name: by-name
model:
  name: /srv/by-name/model
  revision: null
  dtype: auto
  quantization: nf4
  trust_remote_code: false
adapter:
  type: lora
  rank: 2
  alpha: 32.0
  dropout: 0.0
  targets:
  - mlp
  train_modules: []
objective:
  type: sft
data:
  train: /srv/by-name/train.jsonl
  eval: /srv/by-name/eval.jsonl
  eval_fraction: 0.0
  config: null
  split: train
  eval_split: null
  revision: null
  columns: {}
  text_unit: line
  chat_template: auto
  train_on: assistant
  max_length: 4096
  max_prompt_length: null
  overlong: truncate
  on_bad_row: error
  max_examples: null
  shuffle: true
training:
  epochs: 1.0
  max_steps: 4
  batch_size: 4
  batch_size_per_rank: null
  learning_rate: 0.01
  schedule: cosine
  warmup: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  seed: 42
execution:
  strategy: auto
  micro_batch_tokens: auto
  share_prefixes: true
  recompute: auto
  attention: auto
  deepspeed_config: null
  deterministic: false
  timeout_seconds: 600.0
output:
  dir: run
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
