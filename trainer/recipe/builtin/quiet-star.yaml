# Teach Mistral 7B to think between tokens with Quiet-STaR, on one GPU. See docs/guides/quiet-star.md.
name: quiet-star
model:
  name: mistralai/Mistral-7B-v0.1
adapter:
  type: dora
  rank: 8
  alpha: 32
  targets: [q_proj, v_proj]
objective:
  type: quiet_star
  n_ahead: 4                        # the authors' own setting is 12, 4 and 2
  n_ahead_talk: 4
  n_passes: 1
  beta: 0.01                        # at 1, REINFORCE's gradient swamps that of the language loss
data:
  train: HuggingFaceH4/orca-math-word-problems-200k
  split: train_sft
  max_examples: 1000
  chat_template: mistral            # the base has none
  train_on: all
  max_length: 1024
  overlong: truncate                # each row stays one sequence
training:
  batch_size: 8
  learning_rate: 1.0e-4
  warmup: 20
  weight_decay: 0.001
  max_grad_norm: 1.0
output:
  log_every: 1
  save_every: 100
  keep: null                        # all
  trackers: [wandb]
