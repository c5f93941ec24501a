"""`k8s status` reads the lines that a run prints, so these are printed by the run's own display."""

import pytest

from trainer.cluster.kubernetes.progress import parse_progress
from trainer.engine.progress import Display

REWARDED = {"reward": -0.25, "reward_std": 0.5, "reply_tokens": 1200, "entropy": 1.5}


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"seconds": 2}, {"loss": 1.2345, "reward": None, "seconds_left": 1960}),
        ({"seconds": 200, "mfu": 0.4, "peak_gib": 90}, {"loss": 1.2345, "reward": None, "seconds_left": 196000}),
        ({"seconds": 100} | REWARDED, {"loss": None, "reward": -0.25, "seconds_left": 98000}),
    ],
)
def test_the_last_step_that_a_run_has_printed_is_its_progress(capsys, more, expected):
    display = Display(1000, 0, 10)
    for step in (10, 20):
        display.show({"step": step, "loss": 1.2345, "tokens": 90000} | more)
    display.show({"step": 20, "eval_loss": 3.0})
    assert parse_progress(capsys.readouterr().err.splitlines()) == {"step": 20, "steps": 1000} | expected


def test_a_log_without_steps_has_no_progress():
    assert parse_progress(["Resuming from step 3", ""]) is None
