"""Quiet-STaR on a miniature, and its oracle: a loop over positions with the model's own attention and full logits."""

import copy
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F

from tests.support.learners import scorer_of
from tests.support.oracle import plain_model
from trainer.data.examples import Tokens
from trainer.model import adapters
from trainer.model.loading.source import find_model
from trainer.model.scorer import Batch
from trainer.objectives import objective_for
from trainer.objectives.quiet_star.thought_layout import grow
from trainer.objectives.quiet_star.thought_parts import stored_name
from trainer.recipe import schema

CPU = torch.device("cpu")


def tokens(ids, masked=()):
    trained = np.arange(len(ids)) > 0
    trained[list(masked)] = False
    return Tokens(np.array(ids, dtype=np.int64), trained)


def random_ids(length, seed):
    return np.random.default_rng(seed).integers(10, 1000, length).tolist()


class Setup:
    """Unless `fresh`, the mixer has a say, the markers differ, and attention is far from uniform."""

    def __init__(self, family="llama", adapter="none", fresh=False, window=None, **settings):
        self.source = find_model(schema.Model(name=f"miniature:{family}"))
        self.settings = schema.QuietStar(type="quiet_star", **{"beta": 1} | settings)
        self.model = plain_model(self.source.folder)
        if window:
            self.model.config.get_text_config().sliding_window = window
        adapters.adapt(self.model, schema.Adapter(type=adapter, rank=4), seed=0)
        torch.manual_seed(0)
        self.objective = objective_for(self.settings)
        self.objective.attach(self.model, self.source)
        self.thinker = self.objective.thinker
        if not fresh:
            with torch.no_grad():
                for parameter in [*self.model.parameters(), *self.thinker.mixer.parameters()]:
                    parameter += 0.1 * torch.randn_like(parameter)
                for marker in self.thinker.markers.parameters():
                    marker += 0.001 * torch.randn_like(marker)
        self.plain, self.scorer = copy.deepcopy(self.model), scorer_of(self.model)

    def batch(self, sequences, share=True, seed=(42, 1)):
        return Batch(sequences, True, share, self.objective.score_all(sequences), seed)

    def predict(self, sequences, thoughts=None, **options):
        batch = self.batch(sequences, **options)
        [forest] = batch.forests
        if thoughts is None:
            return self.thinker(self.scorer, forest, batch.seed, CPU)
        return self.thinker.predict(self.scorer, forest, grow(forest, self.settings.n_ahead_talk), thoughts)

    def figures(self, sequences, **options):
        sums, _ = self.objective.sums(self.scorer, self.batch(sequences, **options), CPU)
        counts = self.objective.counts([(sequence,) for sequence in sequences])
        means = {name: sums[name] / counts[figure.per] for name, figure in self.objective.metrics.items()}
        return means | {"loss": sum(means[name] * figure.weight for name, figure in self.objective.metrics.items())}

    def thoughts_of(self, sequence, seed=(42, 1)):
        """[positions but the last, passes, sampled tokens]"""
        [forest] = self.batch([tokens(sequence.ids)]).forests
        return self.thinker.sample(self.scorer, forest, grow(forest, 1), seed, CPU)

    def parts(self):
        """Copies, by the names that they are stored under."""
        return {stored_name(name): p.detach().clone().requires_grad_() for name, p in self.thinker.named_parameters()}


def branch_states(model, parts, ids, position, thought, horizon):
    """The root's state and then each slot's, from a forward pass over this one branch as an ordinary sequence."""
    embed = model.get_input_embeddings()
    start, end = ([100 * parts[name][:1]] if name in parts else [] for name in ("start_embedding", "end_embedding"))
    text = embed(torch.tensor(ids[: position + horizon]))
    row = torch.cat([text[: position + 1], *start, embed(thought), *end, text[position + 1 :]])
    return model.get_decoder()(inputs_embeds=row[None], use_cache=False).last_hidden_state[0, position:]


def mixed_state(parts, plain, after):
    hidden = torch.cat([plain, after])
    for layer in ("talk_head.0.0", "talk_head.0.2"):
        hidden = F.relu(parts[f"{layer}.weight"] @ hidden + parts[f"{layer}.bias"])
    weight = parts["talk_head.0.4.weight"] @ hidden
    return (1 - weight) * plain + weight * after, weight[0]


def loop_figures(model, parts, settings, sequences, thoughts):
    """The objective's figures, given `thoughts[sequence][position, pass]`."""
    head, horizon = model.get_output_embeddings().weight, settings.n_ahead_talk
    held = (lambda tensor: tensor.detach()) if settings.optimize_lm_head_only_at_start else (lambda tensor: tensor)
    found = SimpleNamespace(
        base_loss=[], thought_loss=[], next_token_thought_loss=[], reward=[], mixing_weight=[], policy_loss=[]
    )
    for sequence, own in zip(sequences, thoughts, strict=True):
        ids = torch.tensor(sequence.ids)
        plain = model.get_decoder()(input_ids=ids[None], use_cache=False).last_hidden_state[0]
        base = F.cross_entropy(plain[:-1] @ head.T, ids[1:], reduction="none")
        found.base_loss += list(base[torch.tensor(sequence.trained[1:])])
        for i in range(len(ids) - 1):
            offsets = [m for m in range(horizon) if i + m + 1 < len(ids) and sequence.trained[i + m + 1]]
            rewards, likelihoods = [], []
            for thought in own[i] if offsets else []:
                states, reward = branch_states(model, parts, sequence.ids, i, thought, horizon), 0
                for m in offsets:
                    mixed, weight = mixed_state(parts, held(plain[i + m]), states[settings.n_ahead - 1 + m])
                    loss = F.cross_entropy(held(head) @ mixed, ids[i + m + 1])
                    found.thought_loss.append(loss)
                    found.next_token_thought_loss += [loss] * (m == 0)
                    found.mixing_weight.append(weight.abs())
                    reward = reward + (base[i + m] - loss).detach()
                before = states[int(settings.use_start_thought_token) :][: len(thought)]
                rewards.append(reward)
                likelihoods.append(-F.cross_entropy(before @ held(head).T / 3, thought))
            if len(offsets) == horizon:
                baseline = sum(rewards) / len(rewards) if len(rewards) > 1 else 0
                found.reward += rewards
                found.policy_loss += [-(r - baseline).relu() * p for r, p in zip(rewards, likelihoods, strict=True)]
    means = {name: torch.stack(values).mean() for name, values in vars(found).items()}
    loss = (means["base_loss"] + means["thought_loss"]) / 2
    if settings.include_policy_loss and thoughts[0].shape[-1]:
        return means | {"loss": loss + settings.beta * means["policy_loss"]}
    return {name: value for name, value in means.items() if name != "policy_loss"} | {"loss": loss}
