"""The run directory: manifest, metrics, checkpoints and model card."""
