"""The `trainer` command. Heavy imports stay inside command bodies, so that help answers at once."""
