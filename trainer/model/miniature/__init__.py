"""Small models of real architectures, for smoke runs, the probe and tests."""
