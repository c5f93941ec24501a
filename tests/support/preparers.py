"""`trainer` processes that prepare data in workers, and wait in mid-preparation until a test lets them go on."""

import os
import time
from pathlib import Path

from tests.support.processes import command_line


def held_up(*words):
    """Writes rendering-PID, with the PID of the command, and renders only once the file `go` exists."""
    from trainer.data import prepare

    render, command = prepare._render, os.getpid()

    def waiting(*arguments):
        Path(f"rendering-{command}").touch()
        while not Path("go").exists():
            time.sleep(0.02)
        return render(*arguments)

    prepare._render, prepare._CHUNK_CHARACTERS, prepare._cores = waiting, 200, lambda: 2
    command_line(*words)
