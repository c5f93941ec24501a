"""Read LLaMA-Factory's configs as recipes."""
