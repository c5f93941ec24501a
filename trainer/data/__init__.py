"""Data: read -> normalize -> render -> cache -> schedule -> layout."""
