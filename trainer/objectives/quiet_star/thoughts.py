"""Think at every position of a forest at once, and predict the text that follows with and without the thoughts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.batching.forest import Forest
from trainer.errors import UnfitError
from trainer.model.attention.kernels import to_device
from trainer.model.capabilities import capabilities_of
from trainer.model.scorer import Scorer, decode
from trainer.objectives.quiet_star.thought_attention import BranchAttention, Memory
from trainer.objectives.quiet_star.thought_layout import Branches, grow
from trainer.objectives.quiet_star.thought_parts import Markers, Mixer, Vocabulary, mean_embedding
from trainer.objectives.quiet_star.thought_sampling import Sampler, folded, pass_keys
from trainer.recipe.schema import QuietStar

_BANNED_LOGIT = -1e4  # finite, since a whole tile of the vocabulary may be banned


def require_branching(model: Any) -> None:
    config, capabilities = model.config, capabilities_of(model.config)
    if cause := capabilities.why_no_branches:
        raise UnfitError(
            f"objective.type=quiet_star grows a branch at every position, and this {config.model_type} {cause}.\n"
            "Use Llama, Mistral, Gemma 3 or GLM-4.7-Flash, or set objective.type=sft."
        )
    if capabilities.balances_routers and not hasattr(model, "peft_config"):
        raise UnfitError("objective.type=quiet_star has no balancing loss for routers. Set adapter.type=lora.")


def softcap_of(model: Any) -> float | None:
    return capabilities_of(model.config).logit_softcap


@dataclass(frozen=True)
class States:
    """Final hidden states."""

    plain: Tensor  # [the forest's tokens, hidden]
    slots: Tensor  # [branches, passes, n_ahead + n_ahead_talk - 2, hidden]


@dataclass(frozen=True)
class Predictions:
    """The losses of each branch's targets. The tensors are zero where a branch's target is not trained."""

    branches: Branches
    thoughts: Tensor  # [branches, passes, sampled tokens]
    before_thoughts: Tensor  # [branches, passes, sampled tokens, hidden]: the states that they were drawn from
    base_loss: Tensor  # [branches, 1, horizon]
    thought_loss: Tensor  # [branches, passes, horizon]
    weight: Tensor  # [branches, passes, horizon]


@dataclass(frozen=True)
class _HeadView:
    """Reads the weight when asked, since under ZeRO-3 it is whole only inside the scorer's head."""

    layer: Any
    detached: bool
    bias: Tensor | None = None  # no family that branches has one of its own

    @property
    def weight(self) -> Tensor:
        return self.layer.weight.detach() if self.detached else self.layer.weight


class Thinker(nn.Module):
    """Holds the markers and the mixer, and not the model. It calls modules in one order whatever the batch is."""

    def __init__(self, settings: QuietStar, model: Any, vocabulary: Vocabulary) -> None:
        super().__init__()
        require_branching(model)
        marker = mean_embedding(model, vocabulary.dashes)
        self.settings, self.markers = settings, Markers(settings, marker)
        self.mixer = Mixer(marker.shape[-1]).to(marker.device)
        self.sampler = Sampler(vocabulary.unspoken)

    def forward(self, scorer: Scorer, forest: Forest, seed: Sequence[int], device: torch.device) -> Predictions:
        """Think after each position of a `forest` that scores all tokens, and predict the tokens that follow."""
        branches = grow(forest, self.settings.n_ahead_talk)
        thoughts = self.sample(scorer, forest, branches, seed, device)
        return self.predict(scorer, forest, branches, thoughts)

    @torch.no_grad()
    def sample(
        self, scorer: Scorer, forest: Forest, branches: Branches, seed: Sequence[int], device: torch.device
    ) -> Tensor:
        """Sample the thoughts of all branches together, with one forward pass for each sampled token."""
        model, settings = scorer.model, self.settings
        keys = pass_keys(branches.keys, seed, settings.n_passes)
        thoughts = torch.empty((*keys.shape, settings.sampled_tokens), dtype=torch.int64, device=device)
        attention, memory = BranchAttention(forest, branches, settings.n_passes, scorer.kernel, device), Memory()
        embed = model.get_input_embeddings()
        for index in range(settings.sampled_tokens):
            if index == 0:
                text = embed(to_device(forest.ids, device))
                start = self.markers(text)[0].expand(*keys.shape, -1, -1)
                states = _decode(model, attention, memory, start, 1, (text, to_device(forest.positions, device)))
                last = _with_roots(states, branches)[:, :, -1]
            else:
                slot = settings.use_start_thought_token + index
                last = _decode(model, attention, memory, embed(thoughts[:, :, index - 1, None]), slot).slots[:, :, 0]
            layer, draws = model.get_output_embeddings(), folded(keys, index).ravel()
            thoughts[:, :, index] = self.sampler(last.flatten(0, 1), draws, layer, softcap_of(model)).view(keys.shape)
        return thoughts

    def states(self, scorer: Scorer, forest: Forest, branches: Branches, thoughts: Tensor) -> States:
        """Run one differentiable pass over the forest and all of its branches."""
        device, shape = thoughts.device, thoughts.shape[:2]
        following = to_device(forest.score_token[branches.ahead[:, :-1]], device)[:, None].expand(*shape, -1)
        own = torch.cat([thoughts, following], dim=2)
        embedded = scorer.model.get_input_embeddings()(torch.cat([to_device(forest.ids, device), own.flatten()]))
        text, slots = embedded.split([len(forest.ids), own.numel()])
        thought, ahead = slots.view(*own.shape, text.shape[1]).split([thoughts.shape[2], following.shape[2]], dim=2)
        start, end = (marker.expand(*shape, -1, -1) for marker in self.markers(text))
        attention = BranchAttention(forest, branches, shape[1], scorer.kernel, device)
        slots = torch.cat([start, thought, end, ahead], dim=2)
        return _decode(scorer.model, attention, None, slots, 1, (text, to_device(forest.positions, device)))

    def predict(self, scorer: Scorer, forest: Forest, branches: Branches, thoughts: Tensor) -> Predictions:
        settings, model, device = self.settings, scorer.model, thoughts.device
        states = self.states(scorer, forest, branches, thoughts)
        scores, of_prediction = np.unique(branches.ahead[branches.trained], return_inverse=True)
        plain = states.plain.index_select(0, to_device(forest.score_at[scores], device))
        tokens, own_score = to_device(forest.score_token[scores], device), to_device(of_prediction, device)
        base_loss = -scorer.head(plain, tokens, model.get_output_embeddings(), softcap_of(model))

        branch, offset = (to_device(np.ascontiguousarray(at), device) for at in np.nonzero(branches.trained))
        after = states.slots[branch, :, settings.n_ahead - 2 + offset]  # [predictions, passes, hidden]
        plain = plain.detach() if settings.optimize_lm_head_only_at_start else plain
        mixed, weight = self.mixer(plain[own_score, None].expand_as(after), after)
        thought_loss = -self.log_probabilities(scorer, mixed, tokens[own_score, None].expand_as(weight))

        def spread(values: Tensor) -> Tensor:
            empty = values.new_zeros(*branches.trained.shape, values.shape[1])
            return empty.index_put((branch, offset), values).transpose(1, 2)

        first = int(settings.use_start_thought_token)
        before = _with_roots(states, branches, settings.sampled_tokens)[:, :, first : first + settings.sampled_tokens]
        losses = spread(base_loss[own_score, None]), spread(thought_loss)
        return Predictions(branches, thoughts, before, *losses, spread(weight))

    def log_probabilities(
        self, scorer: Scorer, hidden: Tensor, tokens: Tensor, temperature: float = 1.0, banned: Sequence[int] = ()
    ) -> Tensor:
        """Score tokens through the head, as everything but the base loss sees it, among all but the `banned`."""
        softcap, bias = softcap_of(scorer.model), None
        if banned:
            bias = torch.zeros(scorer.text_config.vocab_size, device=hidden.device)
            bias[list(banned)] = _BANNED_LOGIT
        layer = _HeadView(scorer.model.get_output_embeddings(), self.settings.optimize_lm_head_only_at_start, bias)
        hidden = hidden.flatten(0, -2) / temperature
        return scorer.head(hidden, tokens.flatten(), layer, softcap and softcap / temperature).view(tokens.shape)


def _with_roots(states: States, branches: Branches, slots: int | None = None) -> Tensor:
    """Return the first slots of each branch, after its root as slot 0."""
    roots = states.plain.index_select(0, to_device(branches.root, states.plain.device))
    return torch.cat([roots[:, None, None].expand(-1, states.slots.shape[1], -1, -1), states.slots[:, :, :slots]], 2)


def _decode(
    model: Any,
    attention: BranchAttention,
    memory: Memory | None,
    slots: Tensor,  # [branches, passes, slots, hidden]: embeddings
    first_slot: int,
    text: tuple[Tensor, Tensor] | None = None,  # the forest's embeddings and positions, unless `memory` has it
) -> States:
    offsets = first_slot + torch.arange(slots.shape[2], device=slots.device)
    embeddings = slots.flatten(0, 2)
    positions = (attention.root_positions[:, None, None] + offsets).expand(slots.shape[:3]).flatten()
    own = len(positions)
    if text is not None:
        embeddings, positions = torch.cat([text[0], embeddings]), torch.cat([text[1], positions])
    output = decode(model, attention.paths(memory), positions, inputs_embeds=embeddings[None])
    plain, rest = output.last_hidden_state.squeeze(0).split([len(positions) - own, own])
    return States(plain, rest.view(slots.shape))
