"""Thoughts are drawn from the right distribution, and nothing that is held grows with the square of the length."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.thoughts import Setup, random_ids, tokens
from trainer.objectives.quiet_star import thought_attention
from trainer.objectives.quiet_star.thought_sampling import Sampler, pass_keys, prefix_keys


def test_draws_follow_the_softmax_and_avoid_banned_tokens():
    torch.manual_seed(0)
    logits, draws = torch.randn(23), 20_000  # not a square, so the last group is short
    keys = pass_keys(prefix_keys([7] * (draws // 2)), (42, 1), passes=2).ravel()
    drawn = Sampler(banned=[3])(torch.ones(draws, 1), keys, SimpleNamespace(weight=logits[:, None]), None)

    counts, allowed = torch.bincount(drawn, minlength=23), torch.arange(23) != 3
    expected = draws * logits[allowed].softmax(0)
    assert counts[3] == 0 and len(counts) == 23
    assert ((counts[allowed] - expected) ** 2 / expected).sum() < 46.8  # χ² with 21 degrees of freedom, at 0.1%


def test_thoughts_change_with_the_seed_the_step_the_pass_and_the_example():
    own, ids = Setup(n_passes=2), random_ids(30, seed=0)
    thoughts = own.thoughts_of(tokens(ids))
    assert torch.equal(thoughts, own.thoughts_of(tokens(ids)))
    others = [own.thoughts_of(tokens(ids), seed) for seed in [(42, 2), (43, 1), (1, 42)]]
    for other in [*others, thoughts.flip(1), own.thoughts_of(tokens([5, *ids[1:]]))]:
        assert (other == thoughts).float().mean() < 0.2


class _Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        self.seen |= {tuple(result.shape)} if isinstance(result, torch.Tensor) else set()
        return result


def test_what_the_backward_pass_keeps_and_the_largest_tensor_grow_linearly(monkeypatch):
    monkeypatch.setitem(thought_attention._SCORES, "cpu", 2**17)
    own = Setup(adapter="lora")

    def held(length):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with _Shapes() as shapes, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            figures = own.figures([tokens(random_ids(length, seed=0))])
        assert figures["loss"].requires_grad
        return np.array([sum(kept.values()), max(map(np.prod, shapes.seen))])

    short, middle, long = held(200), held(400), held(800)
    assert long - middle == pytest.approx(2 * (middle - short), rel=0.05)


@torch.no_grad()
def test_bf16_arithmetic_stays_close_to_fp32():
    own, sequences = Setup("mistral", adapter="dora"), [tokens(random_ids(12, seed=0))]
    exact = own.predict(sequences)
    for parameter in own.model.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16):
        rounded, loss = own.predict(sequences, exact.thoughts), own.figures(sequences)["loss"]
    with torch.enable_grad():
        loss.backward()
    torch.testing.assert_close(rounded.thought_loss, exact.thought_loss, rtol=0.03, atol=0)
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in own.thinker.parameters())
