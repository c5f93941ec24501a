"""KTO, SimPO, DPO with full weights and distillation give the same run on any layout, and resume as they were."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.oracle import answer_log_probabilities, corpus_of, plain_model, reloaded
from tests.support.processes import trainer
from tests.support.runs import assert_same_training, chats, column, manifest, pairs, tiny_recipe
from trainer.data.examples import Tokens
from trainer.model.loading.source import find_model
from trainer.model.miniature.build import miniature_folder, twin_of
from trainer.recipe.load import load_recipe
from trainer.recipe.schema import Model

pytestmark = pytest.mark.slow
FULL = {"adapter": {"type": "none"}, "training": {"learning_rate": 1e-4}}


def in_ci(*values):
    return pytest.param(*values, marks=pytest.mark.ci)


def labelled(count, start=0):
    return [row | {"label": at % 3 > 0} for at, row in enumerate(chats(count, start))]


def recipe_for(case, folder):
    if case.startswith("kto"):
        sections = {"objective": {"type": "kto", "undesirable_weight": 2}} | (FULL if case == "kto-full" else {})
        return tiny_recipe("llama", labelled(9), labelled(6, 100), folder, **sections)
    if case == "simpo":
        return tiny_recipe("mistral", pairs(9), pairs(3, 100), folder, objective={"type": "simpo"})
    if case == "dpo-full":
        return tiny_recipe("gemma3", pairs(9), pairs(3, 100), folder, objective={"type": "dpo"}, **FULL)
    family = "glm4_moe_lite" if case == "distill" else "gemma3"
    student = find_model(Model(name=f"miniature:{family}"))
    teacher = shutil.copytree(twin_of(student.config(), student.tokenizer()), folder / "teacher")
    objective = {"type": "distill", "teacher": str(teacher), "on_policy": case == "on-policy", "max_new_tokens": 6}
    return tiny_recipe(family, folder=folder, objective=objective, **FULL if case == "distill-full" else {})


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    done = {}

    def run(case):
        if case not in done:
            folder = tmp_path_factory.mktemp(case)
            done[case] = recipe_for(case, folder), folder / "run"
            trainer("train", done[case][0], "execution.share_prefixes=false", "output.save_every=3").ok()
        return done[case]

    return run


@pytest.mark.parametrize(
    ("case", "strategy"),
    [
        *[("kto", "ddp"), ("kto", "zero2"), in_ci("kto-full", "zero3"), ("kto-full", "fsdp")],
        *[("dpo-full", "zero1"), ("dpo-full", "zero3"), in_ci("dpo-full", "fsdp")],
        *[in_ci("distill", "zero3"), ("distill", "fsdp"), ("distill-full", "zero3"), ("distill-full", "zero2")],
        *[in_ci("on-policy", "fsdp"), ("on-policy", "zero3")],
        in_ci("simpo", "zero2"),
    ],
)
def test_two_ranks_train_as_one_does(one_rank, case, strategy):
    recipe, reference = one_rank(case)
    execution = [f"execution.strategy={strategy}", "execution.micro_batch_tokens=64", "execution.recompute=true"]
    trainer("train", recipe, "output.dir=run", *execution, ranks=2).ok()

    assert set(column("run", "strategy")) == {strategy} and set(column("run", "world_size")) == {2}
    assert_same_training("run", reference, tolerance=3e-4)


def held_out_of(recipe):
    split = corpus_of(load_recipe(recipe)).held_out
    return [split[at] for at in range(len(split))]


@torch.no_grad()
def gain(run, family):
    tuned, base = reloaded(run), plain_model(miniature_folder(family))
    return lambda tokens: (
        (answer_log_probabilities(tuned, tokens) - answer_log_probabilities(base, tokens)).sum().item()
    )


def test_dpos_cache_gives_the_loss_of_the_untouched_base(one_rank):
    recipe, run = one_rank("dpo-full")
    gained = gain(run, "gemma3")
    margins = torch.tensor([gained(chosen) - gained(rejected) for chosen, rejected in held_out_of(recipe)])
    before, *_, after = column(run, "eval_loss")

    assert before == pytest.approx(np.log(2), rel=1e-5) and abs(after - before) > 1e-3
    assert after == pytest.approx(-F.logsigmoid(0.1 * margins).mean().item(), rel=1e-4)


@pytest.mark.parametrize("case", ["kto", "kto-full"])
def test_ktos_baseline_is_over_each_whole_step(one_rank, case):
    recipe, run = one_rank(case)
    gained, held_out, losses = gain(run, "llama"), [tokens for (tokens,) in held_out_of(recipe)], []
    for step in (held_out[:4], held_out[4:]):
        mixed = []
        for at, own in enumerate(step):
            prompt, answer = own.ids[: own.trained.argmax()], step[at - 1][step[at - 1].trained.argmax() :]
            mixed.append(Tokens(np.append(prompt, answer.ids), np.append(np.zeros(len(prompt), bool), answer.trained)))
        kl = max(0, np.mean([*map(gained, mixed)]))
        for tokens in step:
            good = 1 / (1 + np.exp(-0.1 * (gained(tokens) - kl)))
            losses.append(1 - good if tokens.desirable else 2 * good)

    assert column(run, "eval_kl")[-1] > 0.1
    assert column(run, "eval_loss")[-1] == pytest.approx(np.mean(losses), rel=1e-4)


def stopped_at_step_3(run):
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns("final", "step-6"))
    Path("run/manifest.json").write_text(json.dumps(manifest() | {"status": "stopped"}))


@pytest.mark.parametrize("lost", ["the run's copy", "both copies"])
def test_dpo_resumes_on_other_ranks_with_its_reference(one_rank, lost):
    recipe, reference = one_rank("dpo-full")
    stopped_at_step_3(reference)
    Path("run/reference.safetensors").write_bytes(b"cut short")
    if lost == "both copies":
        state = json.loads((path := Path("run/checkpoints/step-3/state.json")).read_text())
        path.with_name("reference.safetensors").unlink()
        del state["checksums"]["reference.safetensors"]
        path.write_text(json.dumps(state))
    said = trainer("train", recipe, "output.dir=run", "execution.strategy=zero3", ranks=2).ok().err

    assert "Resuming" in said and ("frozen copy of the first weights" in said) == (lost == "both copies")
    assert_same_training("run", reference, tolerance=3e-4)


def test_distillation_resumes_with_a_teacher_that_has_moved_and_not_with_another(one_rank):
    recipe, reference = one_rank("on-policy")
    stopped_at_step_3(reference)
    shutil.copytree(reference.parent / "teacher", "moved")
    words = ["train", recipe, "output.dir=run", "execution.share_prefixes=false"]
    refused = trainer(*words, "objective.teacher=miniature:gemma3")
    trainer(*words, "objective.teacher=moved").ok()

    assert refused.code == 2 and "the teacher: " in refused.err
    assert_same_training("run", reference, tolerance=0)
    assert "distillation from" in Path("run/final/README.md").read_text()


@pytest.mark.parametrize(("case", "figure"), [("distill", "divergence"), ("kto-full", "reward_accuracy")])
def test_eval_gives_the_figure_that_the_run_measured_last(one_rank, case, figure):
    _, run = one_rank(case)
    found = json.loads(trainer("eval", str(run), "--json", "--rows=0").ok().out)

    assert found["tuned"][figure] == pytest.approx(column(run, f"eval_{figure}")[-1], rel=1e-4)
    # Here the base is its own reference, and ties exactly. At step 0 of the run, rounding breaks those ties.
    first = column(run, "eval_divergence")[0] if figure == "divergence" else 0
    assert found["base"][figure] == pytest.approx(first, rel=1e-4)
