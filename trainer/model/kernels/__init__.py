"""Faster forms of plain operations, and the checks that admit them."""
