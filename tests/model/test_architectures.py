"""Each architecture on a forest against plain transformers and PEFT, one example at a time, token by token.

docs/reference/models.md's table is what these tests show. TRAINER_WRITE_DOCS=1 writes it.
"""

import os
import re
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.support.architectures import ARCHITECTURES, miniature, real_config
from tests.support.learners import (
    CPU,
    assert_same_gradients,
    gradients_of,
    learner_for,
    random_forest,
    recomputing,
    twin_of,
)
from tests.support.oracle import answer_log_probabilities
from trainer.errors import UnfitError
from trainer.model.adapters.inject import switch_off_own_dropout
from trainer.model.adapters.targets import resolve_targets
from trainer.model.capabilities import capabilities_of
from trainer.model.loading.load import empty_model
from trainer.model.loading.source import find_model
from trainer.model.scorer import Batch
from trainer.recipe import schema

QUICK = ["Llama 4", "Qwen3.5", "Gemma 2", "gpt-oss", "Nemotron-H"]
PAGE = Path(__file__).parents[2] / "docs" / "reference" / "models.md"
WORDS = {"chunks": "chunked attention", "sinks": "sinks", "softcap": "capped attention"}


def assert_equals_plain(learner, seed, share=True):
    twin, sequences = twin_of(learner), [tokens for (tokens,) in random_forest(seed, longest=50)]
    batch = Batch(sequences, packed=True, share=share)
    got = learner.scorer(batch, CPU)[0][batch.target_sequence.argsort(kind="stable")]
    wanted = torch.cat([answer_log_probabilities(twin, tokens) for tokens in sequences])
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=0)

    upstream = torch.randn(len(wanted), generator=torch.Generator().manual_seed(seed))
    learner.zero_grad()
    (got @ upstream).backward()
    ours = {name: p.grad for name, p in learner.trainable_parameters().items() if p.grad is not None}
    assert_same_gradients(ours, gradients_of(twin, wanted @ upstream), tolerance=2e-4)


@cache
def row_of(name):
    """Test an architecture, and return its row of the table."""
    folder = miniature(name)
    found, skeleton = (
        capabilities_of(real_config(name)),
        empty_model(find_model(schema.Model(name=folder)).config(), torch.float32),
    )
    assert found.obstacle is None and found.caches_prefixes
    targets = [group for group in ("attention", "mlp", "experts") if has_target(skeleton, group)]
    assert ("experts" in targets) == any(
        parameter.dim() == 3 and "experts" in key for key, parameter in skeleton.named_parameters()
    )
    learner = learner_for(folder, targets=targets)
    switch_off_own_dropout(learner.model)
    assert_equals_plain(learner, seed=0)
    assert_equals_plain(recomputing(learner, 99, keeps_attention=True), seed=1)

    sharing = f"up to {found.rope_threshold:,} tokens" if found.rope_threshold else "yes"
    follows = [*["recurrent state"] * found.recurrent, *map(WORDS.get, found.attention_modifiers)]
    follows += ["capped logits"] * bool(found.logit_softcap) + ["scaled logits"] * (found.logit_scale != 1)
    cells = [name, f"`{ARCHITECTURES[name][0]}`", sharing, ", ".join(targets), ", ".join(follows)]
    return f"| {' | '.join(cells)} |"


def has_target(skeleton, group):
    try:
        return bool(resolve_targets(skeleton, schema.Adapter(targets=[group])))
    except UnfitError:
        return False


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else [pytest.mark.slow, pytest.mark.ci]) for name in ARCHITECTURES],
)
def test_log_probabilities_and_gradients_equal_plain_pefts_as_the_docs_say(name):
    row = row_of(name)
    assert os.environ.get("TRAINER_WRITE_DOCS") or row in PAGE.read_text()


@pytest.mark.slow
def test_the_docs_list_just_these_architectures():
    rows = "".join(f"{row_of(name)}\n" for name in ARCHITECTURES)
    page = re.sub(r"(?<=\|---\|---\|---\|---\|---\|\n)(\|.*\n)*", lambda _: rows, PAGE.read_text(), count=1)
    if os.environ.get("TRAINER_WRITE_DOCS"):
        PAGE.write_text(page)
    assert PAGE.read_text() == page


@pytest.mark.parametrize(
    "name",
    [
        "gpt-oss",
        pytest.param("Granite hybrid", marks=pytest.mark.slow),
        pytest.param("Gemma 4, multimodal", marks=pytest.mark.slow),
    ],
)
def test_a_full_fine_tune_has_plain_gradients_for_sinks_convolutions_and_shared_keys(name):
    assert_equals_plain(
        recomputing(learner_for(miniature(name), type="none"), 2, keeps_attention=True), seed=2, share=name != "gpt-oss"
    )
