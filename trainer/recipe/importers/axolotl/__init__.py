"""Read Axolotl's configs as recipes."""
