"""A plug-in that brings a run's trouble at a known step. A test asks for it with files in the working directory."""

import time
from pathlib import Path

from trainer.plugins import Callback, register_callback


@register_callback
class Pace(Callback):
    def on_step(self, loop, line):
        hold = Path(f"hold-at-{loop.step}")
        if hold.exists():
            Path(f"holding-{loop.step}").touch()
        while hold.exists():
            time.sleep(0.05)
        if Path(f"take-memory-at-{loop.step}").exists():
            self.taken = b"x" * 2**32
