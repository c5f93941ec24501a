"""Start ranks under torchrun or the deepspeed launcher, and supervise them."""
