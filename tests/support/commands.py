"""Run a command that starts no ranks in this process."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest


def command(*words):
    """The exit code, the output and the messages of `trainer`."""
    from trainer.cli.main import main

    with (
        patch.object(sys, "argv", ["trainer", *words]),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as end,
    ):
        main()
    return end.value.code or 0, out.getvalue(), err.getvalue()
