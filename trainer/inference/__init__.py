"""After training: evaluate, chat and export."""
