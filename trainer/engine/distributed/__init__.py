"""The ranks of a run: how they meet, check their hardware and communicate."""
