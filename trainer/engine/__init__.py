"""The checks before a run, the step loop, strategies, and saving and restoring."""
