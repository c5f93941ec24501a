"""The model: loading, adapters, attention over forests, and log-probabilities at targets."""
