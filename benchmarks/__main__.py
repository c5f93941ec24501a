"""`make bench`: each benchmark of speed in turn, or the one that is named first, with its own arguments after it."""

import subprocess
import sys

NAMES = ["steps", "prefixes", "images", "grpo", "episodes", "generation", "experts", "balance", "traffic", "startup"]
OTHERS = ["planned_prefixes", "tool_rows", "prepare", "image_order", "quiet_star", "other_trainers"]
words = sys.argv[1:]
if words and words[0] not in NAMES + OTHERS:
    print(f"usage: python -m benchmarks [{'|'.join(NAMES + OTHERS)} [ARGUMENT...]]")
    print(f"Without a name, {', '.join(NAMES)} run in turn.")
    sys.exit(0 if words[0] in ("-h", "--help") else 2)
for command in [words] if words else [[name] for name in NAMES]:
    if code := subprocess.run([sys.executable, "-m", f"benchmarks.{command[0]}", *command[1:]]).returncode:
        sys.exit(code)
