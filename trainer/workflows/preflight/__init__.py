"""The checks before a run, which need none of its weights."""
