import pytest

from trainer.errors import UnfitError
from trainer.recipe import patterns

NAMES = [f"model.language_model.layers.{layer}.self_attn.{name}_proj" for layer in range(90) for name in "qkvo"]


def test_a_repeat_within_a_repeat_is_answered():
    assert patterns.full_matches(r"(\w+\.?)+_prj", NAMES) == []
    assert patterns.full_matches(r"(\w+\.?)+q_proj", NAMES) == NAMES[::4]


def test_a_pattern_that_never_ends_is_refused_by_its_limit(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.1)
    with pytest.raises(UnfitError, match=r"more than the limit of 0\.1 seconds"):
        patterns.full_matches(r"(.|..|\w)+\d{5}", NAMES)
    with pytest.raises(UnfitError, match=r"more than the limit of 0\.1 seconds"):
        patterns.occurs_in(r"(.|..|\w)+\d{5}", NAMES[0])
