"""`make bench`: each benchmark of speed in turn, or the one that is named first, with its own arguments after it."""

import subprocess
import sys

NAMES = ["steps", "experts", "balance"]
words = sys.argv[1:]
for command in [words] if words and words[0].isidentifier() else [["steps", *words]] if words else [[n] for n in NAMES]:
    if code := subprocess.run([sys.executable, "-m", f"benchmarks.{command[0]}", *command[1:]]).returncode:
        sys.exit(code)
