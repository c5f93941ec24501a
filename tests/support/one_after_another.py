"""A module for a real launcher to start: each rank imports once, then forks for each `trainer` command in a file."""

import json
import os
import sys
from pathlib import Path

import tests.support.preload  # noqa: F401
from tests.support.processes import command_line

*launchers_flags, listed = sys.argv[1:]
for number, (port, words) in enumerate(json.loads(Path(listed).read_text())):
    if os.fork() == 0:
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            os.environ["TORCHELASTIC_RESTART_COUNT"] = str(number)
        else:
            os.environ["MASTER_PORT"] = str(port)
        command_line(*launchers_flags, *words)
    if code := os.waitstatus_to_exitcode(os.wait()[1]):
        sys.exit(code)
os._exit(0)
