# Add tool calling to Synthia-S1-27b (Gemma 3) with LoRA, on one H100.
name: synthia-tool-calling
model:
  name: Tesslate/Synthia-S1-27b     # a multimodal checkpoint; its vision tower is left alone
adapter:
  rank: 64
  alpha: 128
  dropout: 0.05
data:
  train: Codyfederer/synthia-tool-calling-tokenized   # pre-tokenized rows; raw tool conversations work too
  eval_split: auto                  # test, else validation, else none
training:
  batch_size: 32
  weight_decay: 0.01
output:
  trackers: [trackio]
  # hub_repo: Synthia-S1-27b-tool-calling
