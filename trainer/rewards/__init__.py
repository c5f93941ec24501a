"""Score replies, with the built-in rewards and users' functions."""
