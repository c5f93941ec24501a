"""The method's invariants, numbered as in docs/guides/quiet-star.md. The eighth is in test_runs.py."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.support.thoughts import CPU, Setup, branch_states, loop_figures, random_ids, tokens
from trainer.objectives.quiet_star import thought_attention
from trainer.objectives.quiet_star.objective import advantages_of, rewards_of
from trainer.objectives.quiet_star.thought_layout import grow
from trainer.objectives.quiet_star.thought_parts import stored_name
from trainer.objectives.quiet_star.thought_sampling import folded, pass_keys, prefix_keys

TEXT = random_ids(11, seed=0)
# A shared start, a twin, a sequence inside another, and a stranger; with masked prompts, and a gap.
FOREST = [
    tokens(TEXT),
    tokens(TEXT[:6] + random_ids(4, seed=1), masked=range(5)),
    tokens(TEXT[:4]),
    tokens(TEXT[:4]),
    tokens(random_ids(7, seed=2), masked=[4]),
]
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


@pytest.fixture(scope="module")
def setup():
    return Setup(n_ahead=5, n_ahead_talk=3, n_passes=2)


@pytest.mark.parametrize(
    ("family", "window"), [("llama", None), ("mistral", 7), ("mistral", 3), ("gemma3", None), ("glm4_moe_lite", None)]
)
@torch.no_grad()
def test_1_parallel_states_and_samples_are_those_of_a_loop_over_positions(family, window, monkeypatch):
    monkeypatch.setitem(thought_attention._SCORES, "cpu", 3000)  # several tiles to a segment
    own = Setup(family, window=window, n_ahead=6, n_ahead_talk=2, n_passes=2)
    sequences = sorted([tokens(random_ids(19, seed=0)), tokens(random_ids(5, seed=1))], key=len)
    [forest] = own.batch(sequences, share=False).forests
    branches = grow(forest, 2)
    thoughts = own.thinker.sample(own.scorer, forest, branches, (42, 1), CPU)
    states = own.thinker.states(own.scorer, forest, branches, thoughts)

    places = [(sequence.ids, i) for sequence in sequences for i in range(len(sequence) - 1)]
    assert len(places) == len(thoughts)
    for branch, (ids, i) in enumerate(places):
        turn = branch % 2
        wanted = branch_states(own.plain, own.parts(), ids, i, thoughts[branch, turn], horizon=2)
        assert_close(states.plain[branches.root[branch]], wanted[0], **CLOSE)
        assert_close(states.slots[branch, turn], wanted[1:], **CLOSE)
        draws = folded(pass_keys(prefix_keys(ids[: i + 1])[-1:], (42, 1), 2)[0, turn : turn + 1], range(3))
        drawn = own.thinker.sampler(wanted[1:4], draws, own.plain.get_output_embeddings(), None)
        assert drawn.tolist() == thoughts[branch, turn].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"family": "mistral", "window": 6, "adapter": "dora", "n_ahead_talk": 3},
        {"n_ahead": 5, "n_ahead_talk": 2, "n_passes": 2, "beta": 3.0},
        {"n_ahead_talk": 2, "optimize_lm_head_only_at_start": True, "use_end_thought_token": False},
        {"family": "gemma3", "n_ahead_talk": 1, "use_start_thought_token": False},
        {"n_ahead": 3, "n_ahead_talk": 2},
        {"family": "glm4_moe_lite", "adapter": "lora", "n_ahead_talk": 2, "include_policy_loss": False},
    ],
    ids=lambda options: " ".join(f"{key}={value}" for key, value in options.items()),
)
def test_1_every_figure_and_gradient_is_that_of_the_loop(options):
    own = Setup(**options)
    parts, got = own.parts(), own.figures(FOREST)
    wanted = loop_figures(own.plain, parts, own.settings, FOREST, [own.thoughts_of(sequence) for sequence in FOREST])
    assert_close(got, wanted, **CLOSE)
    assert wanted.get("policy_loss", 1) > 0 and wanted["mixing_weight"] > 0.01

    got["loss"].backward()
    wanted["loss"].backward()
    twins = [(p, parts[stored_name(name)]) for name, p in own.thinker.named_parameters()]
    assert all(twin.grad.any() for _, twin in twins)
    for parameter, twin in [*twins, *zip(own.model.parameters(), own.plain.parameters(), strict=True)]:
        if twin.grad is not None:
            assert (parameter.grad - twin.grad).norm() <= 1e-4 * twin.grad.norm() + 1e-7


@torch.no_grad()
def test_2_a_later_token_changes_no_prediction(setup):
    changed = 7
    before = setup.predict([tokens(TEXT)])
    after = setup.predict([tokens([*TEXT[:changed], 5, *TEXT[changed + 1 :]])])
    reads_up_to = (torch.arange(10)[:, None, None] + torch.arange(3)).expand(-1, 2, -1)
    exists = reads_up_to < 10

    assert torch.equal(before.thoughts[:changed], after.thoughts[:changed])
    assert torch.equal((before.weight == after.weight)[exists], (reads_up_to < changed)[exists])
    # The loss reads its target too, which is one token further on.
    assert torch.equal((before.thought_loss == after.thought_loss)[exists], (reads_up_to + 1 < changed)[exists])


@torch.no_grad()
def test_3_a_branch_affects_no_other_branch_and_not_the_text(setup):
    [forest] = setup.batch(FOREST).forests
    branches = grow(forest, 3)
    thoughts = setup.thinker.sample(setup.scorer, forest, branches, (), CPU)
    others = thoughts.clone()
    others[4, 1] = 5
    before, after = (setup.thinker.states(setup.scorer, forest, branches, given) for given in (thoughts, others))

    assert torch.equal(before.plain, after.plain)
    assert (before.slots != after.slots).any(-1).any(-1).nonzero().tolist() == [[4, 1]]


@pytest.mark.parametrize("share", [True, False])
@torch.no_grad()
def test_3_examples_give_together_what_they_give_alone(setup, share):
    alone = [setup.objective.sums(setup.scorer, setup.batch([sequence]), CPU)[0] for sequence in FOREST]
    together, _ = setup.objective.sums(setup.scorer, setup.batch(FOREST, share=share), CPU)
    assert_close(together, {name: sum(sums[name] for sums in alone) for name in together}, **CLOSE)


def test_4_at_the_start_thoughts_change_nothing_and_the_mixer_has_a_gradient():
    own = Setup(fresh=True, n_passes=2)
    predictions, figures = own.predict(FOREST), own.figures(FOREST)
    figures["loss"].backward()

    assert_close(predictions.thought_loss, predictions.base_loss.expand(-1, 2, -1), rtol=0, atol=1e-6)
    assert figures["mixing_weight"] == 0 and figures["reward"] == 0 and figures["policy_loss"] == 0
    assert own.thinker.mixer.layers[-1].weight.grad.abs().max() > 1e-4
    dashes = own.model.get_input_embeddings().weight[own.source.tokenizer().encode("---", add_special_tokens=False)]
    for marker in own.thinker.markers(dashes):
        assert_close(marker, dashes.mean(0, keepdim=True))


@torch.no_grad()
def test_5_advantages_add_up_to_zero_and_equal_thoughts_have_no_policy_loss():
    own = Setup(n_ahead=5, n_passes=3)
    differing = own.predict(FOREST)
    advantages = advantages_of(rewards_of(differing))
    equal = own.predict(FOREST, differing.thoughts[:, :1].expand(-1, 3, -1))

    assert advantages.abs().max() > 0.01 and advantages.sum(1).abs().max() < 1e-5
    assert own.objective.sums_of(own.scorer, differing)["policy_loss"] > 0.1
    assert rewards_of(equal).abs().max() > 0.01
    assert own.objective.sums_of(own.scorer, equal)["policy_loss"] == pytest.approx(0, abs=1e-4)


def test_6_a_positive_advantage_makes_its_thought_likelier():
    own, sequences = Setup(n_ahead=5, n_ahead_talk=2, n_passes=2), [tokens(TEXT[:3])]  # one whole horizon
    before = own.predict(sequences)
    [[branch, turn]] = (advantages_of(rewards_of(before)) > 0).nonzero().tolist()
    own.objective.sums_of(own.scorer, before)["policy_loss"].backward()
    assert all(parameter.grad is None for parameter in own.thinker.mixer.parameters())  # the advantage is detached
    torch.optim.SGD(own.model.parameters(), lr=0.01).step()

    def log_probability(model, states):
        logits = model.lm_head(states.before_thoughts[branch, turn])
        return logits.log_softmax(-1).gather(1, before.thoughts[branch, turn, :, None]).sum()

    assert log_probability(own.model, own.predict(sequences, before.thoughts)) > log_probability(own.plain, before)


def test_7_masked_targets_add_nothing(setup):
    def measured(sequence):
        figures = setup.figures([sequence])
        return figures, torch.autograd.grad(figures["loss"], [*setup.thinker.parameters(), *setup.model.parameters()])

    with_a_masked_end = tokens(TEXT + random_ids(5, seed=3), masked=range(len(TEXT), len(TEXT) + 5))
    assert_close(measured(with_a_masked_end), measured(tokens(TEXT)), **CLOSE)

    prompted = setup.predict([tokens(TEXT, masked=range(8))])
    assert prompted.branches.root.tolist() == [5, 6, 7, 8, 9]  # the rest of the prompt grows no branch
    masked = torch.tensor(~prompted.branches.trained)[:, None]
    assert not (prompted.thought_loss * masked).any() and not (prompted.base_loss * masked).any()
    assert np.flatnonzero(rewards_of(prompted).any(1)).tolist() == [2]
