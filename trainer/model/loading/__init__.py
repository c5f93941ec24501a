"""Find a model's files, and load its weights, quantized where the recipe asks."""
