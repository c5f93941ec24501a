"""Whole runs whose micro-batches share prefixes through the cache, on two ranks under every strategy."""

import json
from pathlib import Path

import pytest

from tests.support.learners import resized
from tests.support.processes import trainer
from tests.support.runs import assert_same_training, chat, column, phrase, tiny_recipe
from tests.support.sharding import PREFETCHING

SYSTEMS = [phrase(1, 40), phrase(1, 40), phrase(2, 30), phrase(1, 40), None]
CHATS = [chat(phrase(n, 3 + n % 5), phrase(n + 3, 4 + n % 9), SYSTEMS[n % 5]) for n in range(13)]
PAIRS = [
    {"prompt": row["messages"][:-1], "chosen": row["messages"][-1]["content"], "rejected": phrase(n, 5)}
    for n, row in enumerate(CHATS)
]
CASES = {  # a family, rows, the recipe's sections, and the strategies that CI runs
    "latents": ("glm4_moe_lite", CHATS, {"adapter": {"targets": ["attention", "experts"]}}, ["zero3"]),
    "hybrid": ("qwen3_5_moe", CHATS, {"adapter": {"type": "none"}, "training": {"learning_rate": 1e-4}}, []),
    "last layer": ("gemma3", CHATS, {"adapter": {"layers": [-1], "train_modules": ["lm_head"]}}, []),
    "dpo": ("llama", PAIRS, {"objective": {"type": "dpo"}}, ["fsdp"]),
    "kto": ("llama", PAIRS, {"objective": {"type": "kto"}, "adapter": {"type": "none"}}, []),
    "grpo": (
        "llama",
        CHATS,
        {"objective": {"type": "grpo", "rewards": ["trainer.rewards.noise:noise"], "samples": 2, "max_new_tokens": 6}},
        [],
    ),
    "distill": (
        "llama",
        CHATS,
        {"objective": {"type": "distill", "on_policy": False}},
        [],
    ),
}
MATRIX = [
    pytest.param(case, strategy, marks=[pytest.mark.slow, pytest.mark.ci] if strategy in in_ci else [pytest.mark.slow])
    for case, (*_, in_ci) in CASES.items()
    for strategy in ["ddp", "zero1", "zero2", "zero3", "fsdp"]
]


@pytest.fixture(scope="module")
def unshared(tmp_path_factory):
    done = {}

    def run(case):
        if case not in done:
            folder = tmp_path_factory.mktemp("unshared")
            family, rows, sections, _ = CASES[case]
            training = {"batch_size": 10, "epochs": 1.3} | sections.get("training", {})
            if case == "distill":
                teacher = resized("llama", folder / "teacher", num_hidden_layers=3)
                sections = {"objective": sections["objective"] | {"teacher": teacher}}
            recipe = tiny_recipe(family, rows, held_out_of(rows), folder, **sections | {"training": training})
            trainer("train", recipe, "execution.share_prefixes=false").ok()
            done[case] = recipe, folder / "run"
        return done[case]

    return run


def held_out_of(rows):
    """The same system prompts before other questions."""
    return [json.loads(json.dumps(row).replace('"user", "content": "', '"user", "content": "Now ')) for row in rows[:7]]


@pytest.mark.parametrize(("case", "strategy"), MATRIX)
def test_two_ranks_with_a_prefix_cache_train_as_one_that_shares_nothing(unshared, case, strategy):
    recipe, reference = unshared(case)
    execution = [f"execution.strategy={strategy}", "execution.micro_batch_tokens=32", "execution.recompute=true"]
    if strategy == "zero3":
        execution.append(f"execution.deepspeed_config={json.dumps(PREFETCHING)}")
    said = trainer("train", recipe, "output.dir=run", *execution, ranks=2).ok().err

    assert "a prefix cache of" in said
    assert column("run", "computed_tokens")[0] < 0.8 * column("run", "tokens")[0]
    assert_same_training("run", reference, tolerance=1e-5, absolute=1e-7)  # GRPO's first loss is 0 but for rounding


SEES_KEPT_GRAPHS = """
from trainer.plan import choose
from trainer.plugins import Callback, register_callback

choose._FIXED_COST["cpu"] = 0  # or prefixes as short as these would not be worth a pass

@register_callback
class Sees(Callback):
    def on_step(self, loop, line):
        line["kept"] = loop.batcher.work(loop.source.examples(loop.step)).stages[0].keeps_graph
"""


@pytest.mark.parametrize("case", ["dpo", pytest.param("kto", marks=pytest.mark.slow)])
def test_a_rank_that_keeps_its_prefixes_graph_trains_as_one_that_shares_nothing(unshared, case):
    recipe, reference = unshared(case)
    Path("sees.py").write_text(SEES_KEPT_GRAPHS)
    trainer("train", recipe, "output.dir=run", "execution.micro_batch_tokens=200", "plugins=[sees.py]").ok()

    assert column("run", "kept")[0]
    assert_same_training("run", reference, tolerance=1e-5, absolute=1e-7)
