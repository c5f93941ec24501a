"""Load a result and ask it for replies, for `predict`, `chat` and `eval`."""
