"""Each metric knows its direction, and only like is ranked with like."""

from pathlib import Path

import pytest

from tests.support.commands import command
from tests.support.finished import plain_run
from tests.support.runs import tiny_recipe
from trainer.engine.progress import closing_words
from trainer.recipe.load import load_recipe
from trainer.run.best import Criterion
from trainer.run.manifest import require_manifest
from trainer.workflows.recipes import runnable_recipe


@pytest.mark.parametrize(
    ("metric", "step"),
    [
        *((name, 1) for name in ("eval_divergence", "cut_off", "kl", "reward_rejected", "nll_loss", "loss/reward")),
        *((name, 2) for name in ("reward", "reward/loss", "reward_accuracy", "reward_margin", "rouge_l")),
    ],
)
def test_the_best_step_follows_the_metrics_direction(metric, step):
    lines = [{"step": n, "eval_loss": 0, f"eval_{metric.removeprefix('eval_')}": n} for n in range(3)]
    assert Criterion.of(load_recipe("quickstart", [f"evaluation.best={metric}"])).ranked(lines)[0]["step"] == step


def test_a_term_of_a_plugins_loss_is_better_lower_whatever_its_name():
    Path("mine.py").write_text(
        "from trainer.plugins import Metric, Objective, register_objective\n"
        "@register_objective('mine')\n"
        "class Mine(Objective):\n"
        "    metrics = {'focal': Metric('examples', 1.0), 'hits': Metric('examples')}\n"
        "    def sums(self, scorer, batch, device): ...\n"
    )
    for best, is_higher_better in (("eval_focal", False), ("eval_hits", True)):
        recipe = runnable_recipe("quickstart", ["plugins=[mine.py]", "objective.type=mine", f"evaluation.best={best}"])
        assert Criterion.of(recipe).higher_is_better == is_higher_better


@pytest.mark.parametrize(("after", "is_worse"), [(2.5, True), (1.5, False)])
def test_the_closing_words_say_when_the_result_is_worse_than_the_base(after, is_worse):
    lines = [{"step": 0, "eval_loss": 2.0}, {"step": 6, "eval_loss": after}]
    words = closing_words(plain_run(), require_manifest(plain_run()), lines)
    assert f"2.0000 before, {after:.4f} after" in words and ("worse than the base model" in words) == is_worse


@pytest.mark.parametrize(
    ("objective", "words", "message"),
    [
        ("dpo", ["--over", "objective.beta=[0.1,0.5]"], "Add evaluation.best=eval_reward_accuracy"),
        ("dpo", ["--over", "objective.type=[dpo,orpo]"], "change what eval_loss measures"),
        ("sft", ["data.eval=null", "data.eval_rows=2", "--over", "training.seed=[1,2]"], "not the same tokens"),
        (
            "sft",
            [f"--over={key}={list(range(1, 1001))}" for key in ("training.seed", "adapter.rank")],
            "1,000,000",
        ),
    ],
    ids=["beta", "objective", "rows", "million"],
)
def test_a_sweep_that_could_not_be_ranked_or_finished_starts_no_run(objective, words, message):
    code, _, err = command("sweep", tiny_recipe(objective={"type": objective}), *words)
    assert code == 2 and message in err and not Path("run").exists()
