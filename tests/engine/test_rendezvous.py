from pathlib import Path

from tests.run.test_starts import rank_of_two
from tests.support.processes import free_port
from tests.support.runs import tiny_recipe

FREEZE = """
import signal
from trainer.plugins import Callback, register_callback

@register_callback
class Freeze(Callback):
    every_rank = True

    def on_step(self, loop, line):
        if loop.world.rank == 1:
            signal.raise_signal(signal.SIGSTOP)
"""


def test_a_node_that_falls_silent_where_an_hour_is_allowed_ends_the_first_node():
    Path("freeze.py").write_text(FREEZE)
    command, port = ["train", tiny_recipe(), "plugins=[freeze.py]", "execution.timeout_seconds=8"], free_port()
    rank_of_two(1, port, *command)
    result = rank_of_two(0, port, *command, SILENT_SECONDS="3").wait(180)
    assert result.code == 200 and "Rank 1 has been silent for 8 s" in result.err
