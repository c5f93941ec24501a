"""The source of examples for objectives that learn from the model's own replies."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Protocol

import numpy as np

from trainer.batching.source import CorpusSource, ExampleSource
from trainer.data.cases import prompt_case
from trainer.data.corpus import Split
from trainer.data.examples import Example, Group, Tokens, join
from trainer.export.saving import generation_config
from trainer.generation.generate import Decoding, Reply, Request
from trainer.objectives.grpo import advantages_of
from trainer.plan.memory import Footprint
from trainer.recipe.objectives import Grpo, Sampling
from trainer.rollout.sampling import sample
from trainer.rollout.scoring import StepRewards
from trainer.rollout.vllm_sampler import VllmSampler
from trainer.run.metrics import Line

if TYPE_CHECKING:
    from trainer.engine.loop import Loop


class Sampler(Protocol):
    """Writes replies with the weights as they are. Every rank calls it with the same requests, and gets all replies.

    One whose arithmetic is not the trainer's gives each reply its `log_probabilities`, and the loss corrects for that.
    """

    def __call__(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]: ...


def sampler_for(loop: "Loop") -> Sampler:
    """Sample on the recipe's server, or else in this process, in batches whose size comes from the plan.

    Were it to come from the memory that happens to be free, a resumed run would round differently.
    """
    job = loop.job
    if job.recipe.objective.samples_on_server:
        loop.callbacks.append(served := VllmSampler(loop))
        return served
    footprint = Footprint(job.recipe, job.sizes, job.machine, job.ranks, job.ranks)

    def in_process(requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        return sample(loop, requests, decoding, footprint.sampled_rows(job.choices.strategy, longest))

    return in_process


class OnPolicySource:
    """Samples a group of replies to each of a step's prompts. Each reply, after its prompt, is an example.

    A draw depends on the seed, the step, the prompt's place in the data and the reply's number, and on no layout.
    """

    on_policy = True

    def __init__(self, loop: "Loop", sampling: Sampling) -> None:
        job = loop.job
        self._loop, self._sampling, self._prompts = loop, sampling, CorpusSource(loop.corpus.train, loop.schedule)
        self.sampler = sampler_for(loop)
        stops = generation_config(job.source, job.source.tokenizer(), job.stop_tokens).eos_token_id
        self.decoding = Decoding(stops, sampling.temperature, measures_entropy=True)
        self._figures: Line = {}

    def examples(self, step: int) -> list[Group]:
        split, positions = self._prompts.split, self._prompts.schedule.positions(step)
        groups = self._groups(split, positions, step)
        self._figures = _figures_of([reply for group in groups for reply in group])
        return self._examples(step, positions, groups)

    def held_out(self, split: Split, positions: Sequence[int]) -> list[Group]:
        """Sample replies to held-out prompts, with the same draws in every evaluation."""
        return _unjudged(split, positions, self._groups(split, positions, 0))

    def figures(self) -> Line:
        return self._figures

    def origins(self, step: int) -> list[str]:
        return self._prompts.origins(step)

    def _groups(self, split: Split, positions: Sequence[int], step: int) -> list[list[Reply]]:
        seed, count = self._loop.job.recipe.training.seed, self._sampling.samples
        requests = [
            Request(ids, self._sampling.max_new_tokens, (seed, step, position, number), token_keys)
            for position in positions
            for prompt in split[position]
            for ids, token_keys in [(prompt.ids.tolist(), prompt.token_keys.tolist())]
            for number in range(count)
        ]
        replies = self.sampler(requests, self.decoding)
        return [replies[start : start + count] for start in range(0, len(replies), count)]

    def _examples(self, step: int, positions: Sequence[int], groups: list[list[Reply]]) -> list[Group]:
        return _unjudged(self._prompts.split, positions, groups)


class RewardedSource(OnPolicySource):
    """Also scores the replies, and gives each its advantage within its group."""

    def __init__(self, loop: "Loop", settings: Grpo) -> None:
        super().__init__(loop, settings.sampling)
        self._settings, self.rewards = settings, StepRewards(loop)

    def _examples(self, step: int, positions: Sequence[int], groups: list[list[Reply]]) -> list[Group]:
        cases = [prompt_case(self._prompts.split, position) for position in positions]
        scored = self.rewards.score(step, cases, groups)
        self._figures = scored.line | self._figures
        return [
            rewarded_group(self._prompts.split[position][0], replies, rewards, self._settings)
            for position, replies, rewards in zip(positions, groups, scored.totals, strict=True)
        ]


def source_for(loop: "Loop") -> ExampleSource:
    settings = loop.job.recipe.objective
    if isinstance(settings, Grpo):
        return RewardedSource(loop, settings)
    if settings.sampling:
        return OnPolicySource(loop, settings.sampling)
    return CorpusSource(loop.corpus.train, loop.schedule)


def rewarded_group(prompt: Tokens, replies: Sequence[Reply], rewards: Sequence[float | None], settings: Grpo) -> Group:
    """Give each reply its advantage. One that is masked for being cut off still counts in the others' advantages."""
    examples = [
        Example.of(sequence_of(prompt, reply, advantage))
        for reply, advantage in zip(replies, advantages_of(rewards, settings.scale_rewards), strict=True)
        if reply.stopped or not settings.mask_truncated
    ]
    return Group(tuple(examples))


def sequence_of(prompt: Tokens, reply: Reply, advantage: float = 0.0) -> Tokens:
    """Put a reply after its prompt. Its tokens are the targets, with the one that stopped it."""
    ids = np.array(reply.tokens, dtype=np.int64)
    sampled = None if reply.log_probabilities is None else np.array(reply.log_probabilities, dtype=np.float32)
    return join(prompt, Tokens(ids, np.ones(len(ids), dtype=bool), sampled, advantage=advantage))


def _unjudged(split: Split, positions: Sequence[int], groups: list[list[Reply]]) -> list[Group]:
    return [
        Group(tuple(Example.of(sequence_of(split[position][0], reply)) for reply in replies))
        for position, replies in zip(positions, groups, strict=True)
    ]


def _figures_of(replies: list[Reply]) -> Line:
    """Where a sampler gives no entropy, the drawn tokens' mean surprise is an unbiased estimate of it."""
    tokens = sum(len(reply.tokens) for reply in replies)
    entropy = sum(-sum(r.log_probabilities or ()) if r.entropy is None else r.entropy for r in replies)
    return {
        "reply_tokens": fmean(len(reply.ids) for reply in replies),
        "cut_off": fmean(not reply.stopped for reply in replies),
        "entropy": entropy / tokens,
    }
