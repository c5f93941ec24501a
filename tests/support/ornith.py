"""A recipe in the layout of the stand-alone Ornith script, with every key that it has."""

ORNITH_YAML = """\
base_model: ornith-ai/Ornith-1.0-35B
lora_r: 8
lora_alpha: 24
lora_dropout: 0.1
target_modules: [q_proj, k_proj, v_proj, o_proj]
lora_task_type: CAUSAL_LM
eval_strategy: steps
eval_steps: 50
deepspeed_config:
  zero_optimization: {stage: 2, reduce_bucket_size: 5e8}
  gradient_accumulation_steps: auto
train_params:
  output_dir: out/adapter
  num_train_epochs: 2
  per_device_train_batch_size: 2
  gradient_accumulation_steps: 3
  learning_rate: 5e-5
  lr_scheduler_type: linear
  weight_decay: 0.02
  warmup_ratio: 0.1
  logging_steps: 5
  save_steps: 70
  save_total_limit: 4
"""
