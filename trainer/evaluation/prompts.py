"""Measure the base and the tuned model of an on-policy run, by their replies to the same held-out prompts."""

from collections import defaultdict
from statistics import fmean
from typing import Any

import numpy as np

from trainer.console import say
from trainer.data.cases import prompt_case
from trainer.data.examples import Example, Tokens
from trainer.errors import UnfitError
from trainer.evaluation.evaluate import Settings, replies_to
from trainer.evaluation.held_out import HeldOut
from trainer.evaluation.teacher import add_divergence
from trainer.generation.generate import Reply
from trainer.generation.replies import call_syntax, read_reply
from trainer.inference.models import SIDES, Models, Side
from trainer.inference.result import Result
from trainer.recipe.rewards import KEY, figures_of
from trainer.rewards import judge as metrics
from trainer.rewards.grading import grade, tasks_of
from trainer.run.evaluation import Evaluation


def evaluate_prompts(result: Result, held_out: HeldOut, settings: Settings) -> tuple[Evaluation, list[dict[str, Any]]]:
    """Return the figures, and a record of each reply. A run without rewards is graded by the rows' answers."""
    recipe, split, syntax = result.recipe, held_out.split, call_syntax(held_out.renderer)
    rewards, references, seconds = (
        recipe.objective.scored_by,
        recipe.evaluation.metrics,
        recipe.execution.timeout_seconds,
    )
    cases = [prompt_case(split, position) for position in range(len(split))[: settings.rows]]
    if not cases:
        raise UnfitError("--rows is 0, and this run is measured by its replies alone. Give it a number of prompts.")
    wanted = [read_reply(case.wanted, syntax) for case in cases]
    tasks = [[] for _ in cases] if rewards else tasks_of(wanted)
    records: list[dict[str, Any]] = [
        {"source": case.source, "prompt": result.decode(case.prompt_ids), "wanted": case.wanted} for case in cases
    ]
    marks: dict[Side, dict[str, list[float]]] = {side: defaultdict(list) for side in SIDES}
    answered: dict[Side, list[Example]] = {}
    metrics.require_known(references)
    with metrics.Judge(rewards, KEY, syntax, seconds) as judge:
        try:
            judge.require_importable()
        except UnfitError as error:
            raise UnfitError(f"{error}\nTo name other rewards, or a file that has moved, add {KEY}=[...].") from error
        models = Models(result)
        for side in SIDES:
            say(f"Evaluating the {side} model: {len(cases):,} replies to generate")
            replies = replies_to(models, side, result, cases, settings)
            asked = zip(cases, replies, strict=True)
            answered[side] = [Example.of(_after(case.prompt_ids, reply)) for case, reply in asked]
            made = [metrics.Completion.of(result.tokenizer, reply) for reply in replies]
            scores = metrics.score(references, cases, made, syntax, seconds)
            if rewards:
                verdicts = judge.score([[pair] for pair in zip(cases, made, strict=True)], result.step, result.step)
                scores = figures_of(rewards, metrics.joined(verdicts)) | scores
            for index, (reply, completion) in enumerate(zip(replies, made, strict=True)):
                own: dict[str, Any] = {
                    name: values[index] for name, values in scores.items() if values[index] is not None
                }
                for task in tasks[index] if cases[index].wanted else ():
                    own = grade(task, wanted[index], read_reply(completion.text, syntax)) | own
                own |= {"reply_tokens": len(reply.ids), "cut_off": not reply.stopped}
                records[index][side] = {"text": completion.text} | own
                for name, mark in own.items():
                    marks[side][name].append(mark)

    notes = [f"Replies are generated for the first {len(cases):,} of {len(split):,} prompts."] * (
        len(cases) < len(split)
    )
    if any(any(marks[side]["cut_off"]) for side in SIDES):
        notes.append("A reply that was cut off is graded as it stands; --max-new-tokens gives it more room.")
    base, tuned = ({name: fmean(values) for name, values in marks[side].items()} for side in SIDES)
    evaluation = Evaluation(
        run=result.manifest.id,
        step=result.step,
        data=split.store.files,
        examples=len(cases),
        base=base,
        tuned=tuned,
        counts={name: len(values) for name, values in marks["tuned"].items()},
        notes=held_out.notes + notes,
    )
    add_divergence(evaluation, models, result, answered)
    return evaluation, records


def _after(prompt: list[int], reply: Reply) -> Tokens:
    ids = np.array([*prompt, *reply.tokens], dtype=np.int64)
    return Tokens(ids, np.arange(len(ids)) >= len(prompt))
