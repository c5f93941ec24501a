"""Try a recipe's reward functions on its data, so that a faulty one is found before any weight is loaded."""

from collections.abc import Sequence
from itertools import cycle, islice
from statistics import fmean
from typing import Any

from trainer.console import say, warn
from trainer.data.cases import Case, by_source, prompt_case
from trainer.data.corpus import Split
from trainer.engine.job import Job
from trainer.errors import TrainerError, UnfitError
from trainer.generation.replies import CallSyntax
from trainer.recipe.rewards import KEY, Reward, weighted
from trainer.recipe.schema import Recipe
from trainer.rewards.judge import Batch, Completion, Judge, joined, means

_ROWS = 8  # of each source
_MOST_ROWS = 2048  # to look through for one that a built-in function judges
_MADE_UP = "I am not sure."


def require_importable(recipe: Recipe) -> None:
    with Judge(recipe.objective.scored_by, KEY) as judge:
        judge.require_importable()


def rehearse_rewards(job: Job, tokenizer: Any, syntax: CallSyntax | None) -> list[str]:
    """Score groups of the rows' own answers and of a made-up reply. Return the columns of those rows."""
    recipe, corpus = job.recipe, job.corpus()
    rewards, sampling = recipe.objective.scored_by, recipe.objective.sampling
    assert sampling is not None
    cases = _some_of_each_source(corpus.train, [str(file.source) for file in job.train.files])
    if corpus.held_out is not None:
        cases += _some_of_each_source(corpus.held_out, [str(file.source) for file in (job.held_out or job.train).files])
    columns = sorted({name for case in cases for name in case.row})

    def group(case: Case, *texts: str) -> Batch:
        made = [
            Completion(text, tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id) for text in texts
        ]
        return [(case, completion) for completion in islice(cycle(made), sampling.samples)]

    with Judge(rewards, KEY, syntax, recipe.execution.timeout_seconds) as judge:
        try:
            verdicts = judge.score([group(case, case.wanted or _MADE_UP, _MADE_UP) for case in cases], columns=columns)
        except TrainerError as error:
            raise UnfitError(f'{error}\nIt was tried on the data\'s own answers, and on "{_MADE_UP}"') from error
        try:
            judge.score([group(cases[0], "")], columns=columns)
        except TrainerError as error:
            warn(f"an empty reply, which a model can give, would stop the run.\n{error}")
    for reward in rewards:
        if reward.is_built_in and reward.figure not in means(joined(verdicts)):
            _require_a_row_for(reward, corpus.train, syntax)

    totals = [weighted(rewards, verdict.scores) for verdict in verdicts]
    own = [found[0] for case, found in zip(cases, totals, strict=True) if case.wanted and found[0] is not None]
    other = [found[1] for found in totals if found[1] is not None]
    names = ", ".join(reward.figure + f" ×{reward.weight:g}" * (reward.weight != 1) for reward in rewards)
    got = [
        f"{who} {fmean(values):.3g}"
        for who, values in (("their answers get", own), ("a made-up reply gets", other))
        if values
    ]
    say(f"Rewards: {names}; tried on {len(cases):,} prompts" + f", where {' and '.join(got)}" * bool(got))
    if idle := [case.source for case, found in zip(cases, totals, strict=True) if found[:2] == [None, None]]:
        warn(f"no reward judges {len(idle)} of those {len(cases)} prompts, such as {idle[0]}, so they teach nothing.")
    return columns


def _spread(positions: Sequence[int], count: int) -> Sequence[int]:
    return positions[:: -(-len(positions) // count)]


def _some_of_each_source(split: Split, sources: Sequence[str]) -> list[Case]:
    return [prompt_case(split, at) for own in by_source(split, sources).values() for at in _spread(own, _ROWS)]


def _require_a_row_for(reward: Reward, train: Split, syntax: CallSyntax | None) -> None:
    positions = _spread(range(len(train)), _MOST_ROWS)
    with Judge([reward], KEY, syntax) as judge:
        for position in positions:
            case = prompt_case(train, position)
            if means(judge.score([[(case, Completion(_MADE_UP, []))]])[0].scores):
                return
    if column := reward.options.get("column"):
        advice = f'It reads the column "{column}", and the rows have {", ".join(case.row)}.'
    elif not case.wanted:
        advice = (
            "They have no answer to compare with. Name its column with data.columns.response=COLUMN, of "
            f"{', '.join(case.row)}."
        )
    elif reward.name.startswith("tool_") and syntax is None:
        advice = "No known parser reads the calls of this chat template."
    else:
        advice = f"The answer of {case.source}, for one, is {case.wanted[:80]!r}. Choose another reward."
    raise UnfitError(f"{KEY}: {reward.name} judges none of {len(positions):,} prompts. {advice}")
