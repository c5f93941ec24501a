"""A plug-in that travels to the pods, by which a test says when a run may go on. It reads files on the volume."""

import signal
import time
from pathlib import Path

from trainer.plugins import Callback, register_callback


@register_callback
class Pacing(Callback):
    """Wait at step N while there is a file hold-at-N, which SIGTERM removes. At leak-at-N, fill the memory once."""

    is_stopping = False

    def on_start(self, loop):
        stop = signal.getsignal(signal.SIGTERM)

        def note(*arguments):
            self.is_stopping = True
            stop(*arguments)

        signal.signal(signal.SIGTERM, note)

    def on_step(self, loop, line):
        hold = Path(f"hold-at-{line['step']}")
        while hold.exists() and not self.is_stopping:
            Path(f"held-at-{line['step']}").touch()
            time.sleep(0.1)
        hold.unlink(missing_ok=True)
        leak = Path(f"leak-at-{line['step']}")
        if leak.exists():
            leak.unlink()
            hoard = [b"x" * 2**26 for _ in range(128)]
            raise AssertionError(f"no memory limit stopped {len(hoard)} blocks")
