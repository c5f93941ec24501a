import json
from pathlib import Path

import pytest

from tests.support.finished import plain_run
from tests.support.processes import trainer
from tests.support.runs import column, tiny_recipe


def test_eval_and_chat_think_and_an_export_says_that_it_does_not():
    objective = {"type": "quiet_star", "n_ahead": 4, "n_ahead_talk": 1}
    trainer("train", tiny_recipe(objective=objective, training={"max_steps": 3, "learning_rate": 1e-2})).ok()
    figures = json.loads(trainer("eval", "run", "--json", "--max-new-tokens", 2).ok().out)
    thinking, plain = (column("run", f"eval_{name}_loss")[-1] for name in ("next_token_thought", "base"))
    assert figures["tuned"]["loss"] == pytest.approx(thinking, rel=1e-5) != plain
    assert figures["base"]["loss"] == pytest.approx(column("run", "eval_base_loss")[0], rel=1e-5)

    answered = trainer("chat", "run", "--prompt", "tea", "--max-new-tokens", 3, "--show-thoughts", "--compare").ok()
    assert answered.err.count(" w=") == 3 and " w=" not in answered.out

    exported = trainer("export", "run", "--format", "merged", "--output", "merged").ok()
    assert "no mixing head" in exported.err and "no mixing head" in Path("merged/README.md").read_text()
    assert not Path("merged/quiet_star.safetensors").exists()


def test_a_run_without_thoughts_has_none_to_show():
    refused = trainer("chat", plain_run(), "--prompt", "tea", "--show-thoughts")
    assert refused.code == 2 and "objective.type=quiet_star" in refused.err
