"""Recipes: the schema, YAML loading, overrides, and the built-in ones."""
