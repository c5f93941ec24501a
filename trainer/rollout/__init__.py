"""Sample the examples of on-policy training."""
