from pathlib import Path

import numpy as np

from tests.support.processes import trainer
from tests.support.runs import chat, steps, tiny_recipe
from trainer.run.spikes import is_spike


def test_noise_and_a_falling_loss_are_no_spikes():
    noisy = (3 * np.exp(-np.arange(2000) / 300) + np.random.default_rng(0).normal(1, 0.1, 2000)).tolist()
    assert not any(is_spike(noisy[step], noisy[max(0, step - 50) : step]) for step in range(2000))
    assert is_spike(2.0, noisy[-50:]) and is_spike(7.4, [7.0, 6.9, 6.3, 6.1, 5.5, 4.5, 4.4])


def test_the_report_names_the_row_that_made_the_loss_spike():
    rows = [*[chat("tea", "rice")] * 29, chat("tea", "minutes euros Lima weather clear")]
    training = {"epochs": 1, "batch_size": 1, "learning_rate": 3e-2, "schedule": "constant"}
    recipe = tiny_recipe(rows=rows, data={"shuffle": False, "eval": None}, training=training, adapter={"type": "none"})
    trainer("train", recipe).ok()
    assert steps()[-1]["spike_rows"] == [f"{Path.cwd()}/train.jsonl:30"]
    assert "train.jsonl:30</td>" in Path("run/report.html").read_text()
