# zen-coder-flash on one GPU: 4-bit weights, routed experts included.
extends: zen-coder-flash
name: zen-coder-flash-qlora
model:
  quantization: nf4
execution:
  strategy: auto
