# Align the Llama 3 8B base model to chat with ORPO, in 4 bits on one GPU.
name: llama3-orpo
model:
  name: meta-llama/Meta-Llama-3-8B  # gated: needs HF_TOKEN
  quantization: nf4
adapter:
  rank: 16
  alpha: 8
  dropout: 0.05
  targets: all-linear
  train_modules: [embed_tokens, lm_head]    # the base never trained the template's header tokens
objective:
  type: orpo
  beta: 0.1
  prompt_loss: true                 # the likelihood term counts the prompt, as TRL's does
data:
  train: HuggingFaceH4/ultrafeedback_binarized
  split: train_prefs
  eval_split: test_prefs
  chat_template: llama3             # the base has none
  max_length: 8192
  max_prompt_length: 1024
  overlong: truncate                # a pair cannot be split
training:
  epochs: 3
  max_grad_norm: 0.3
output:
  eval_every: 1000
  save_every: 0.1                   # every tenth of the run
  keep: null                        # all
  trackers: [tensorboard]
