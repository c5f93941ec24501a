"""Fine-tune language models from short recipes."""

__version__ = "0.1.0"
