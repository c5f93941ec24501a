"""Measure the base and the tuned model on the same held-out examples."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file

from trainer.batching.partition import Partitioning, partition
from trainer.console import Activity, say
from trainer.data.cases import Case, add_rows, by_source, cases_of, source_names
from trainer.errors import TrainerError, UnfitError
from trainer.evaluation.held_out import HeldOut
from trainer.evaluation.teacher import add_divergence
from trainer.generation.generate import Decoding, Reply, Request, context_length
from trainer.generation.replies import CallSyntax, call_syntax, read_reply
from trainer.inference.models import MICRO_BATCH_TOKENS, SIDES, Models, Side
from trainer.inference.result import Result
from trainer.inference.thinking import Thinking, thinks
from trainer.model.adapters.reference import as_reference, keep_reference
from trainer.model.assembly import scoring
from trainer.model.capabilities import capabilities_of
from trainer.model.scorer import Batch
from trainer.objectives.base import per_sequence
from trainer.rewards import judge as metrics
from trainer.rewards.grading import Task, grade, tasks_of
from trainer.run.directory import START
from trainer.run.evaluation import Evaluation

_EXAMPLES_AT_ONCE = 64


@dataclass(frozen=True)
class Settings:
    rows: int | None = None  # examples to generate for
    batch_size: int | None = None
    max_new_tokens: int | None = None
    every_reply: bool = False  # also those that nothing grades


def evaluate(result: Result, held_out: HeldOut, settings: Settings) -> tuple[Evaluation, list[dict[str, Any]]]:
    """Return the figures, and a record of each generated reply."""
    _require_room(result, held_out)
    syntax, references = call_syntax(held_out.renderer), result.recipe.evaluation.metrics
    cases, tasks, notes = _cases(result, held_out, syntax, settings)
    records: list[dict[str, Any]] = [
        {"source": case.source, "prompt": result.decode(case.prompt_ids), "wanted": case.wanted} for case in cases
    ]
    models, scores, reference = Models(result), {}, None
    kind, objective = held_out.kind, result.recipe.objective
    by_gain = kind.judges_answers and objective.uses_reference
    marks: dict[Side, dict[str, list[Any]]] = {side: defaultdict(list) for side in SIDES}
    for side in SIDES:
        say(f"Evaluating the {side} model: {len(held_out.split):,} examples, {len(cases):,} replies to generate")
        with models.use(side) as model:
            scores[side] = _log_probabilities(model, models.thinking(side), result, held_out, models.dtype)
            if side == "tuned" and by_gain:
                reference = _reference_scores(model, result, held_out, models.dtype, notes)
        del model  # a full fine-tune's base makes room for it
        if not np.isfinite(scores[side]).all():
            raise TrainerError(f"The {side} model's loss is not finite. Check its weights, or add model.dtype=fp32.")
        replies = replies_to(models, side, result, cases, settings)
        completions = [metrics.Completion.of(result.tokenizer, reply) for reply in replies]
        asked = metrics.score(references, cases, completions, syntax) if cases else {}
        for index, (case, reply, completion) in enumerate(zip(cases, replies, completions, strict=True)):
            own: dict[str, Any] = {"cut_off": not reply.stopped}
            for task in tasks[index]:
                own |= grade(task, read_reply(case.wanted, syntax), read_reply(completion.text, syntax))
            own |= {name: values[index] for name, values in asked.items() if values[index] is not None}
            records[index][side] = {"text": completion.text} | own
            for name, mark in own.items():
                marks[side][name].append(mark)

    figures: dict[Side, dict[str, float]] = {}
    is_bad = scores["base"][:, 0, 2] > 0
    counted = is_bad if is_bad.all() else ~is_bad
    sources = {name: own & counted for name, own in _sequences_by_source(held_out).items() if (own & counted).any()}
    for side in SIDES:
        sums, lengths, _ = scores[side][:, 0].T * counted  # of a pair, the chosen answer
        loss = float(-sums.sum() / lengths.sum())
        start = scores["base"] if reference is None else reference
        if kind.is_paired:
            marks[side] |= _preferences(scores[side], start, by_gain)
        elif kind.has_label:
            gains = scores[side][:, 0, 0] - start[:, 0, 0]
            marks[side]["reward_accuracy"] = np.where(is_bad, gains < 0, gains > 0).tolist()
        shares = {name: sum(values) / len(values) for name, values in marks[side].items()}
        figures[side] = {"loss": loss, "perplexity": math.exp(min(loss, 700))} | shares
        figures[side] |= {name: float(-sums[own].sum() / lengths[own].sum()) for name, own in sources.items()}
    counts = dict.fromkeys(("loss", "perplexity"), int(lengths.sum())) | {n: len(v) for n, v in marks["tuned"].items()}
    counts |= {name: int(lengths[own].sum()) for name, own in sources.items()}
    if kind.has_label:
        notes.append(f"The loss is of the answers that are labelled {'bad' if is_bad.all() else 'good'}.")
    if by_gain and reference is None:
        each = "pair" if kind.is_paired else "answer"
        notes.append(f"{objective.title}'s reward is a gain over the base, so the base itself ties on every {each}.")
    if thinks(result):
        notes.append("The tuned model thinks before every token; the base does not.")
    if any(figures[side].get("cut_off") for side in SIDES):
        notes.append("A reply that was cut off is graded as it stands; --max-new-tokens gives it more room.")
    evaluation = Evaluation(
        run=result.manifest.id,
        step=result.step,
        data=held_out.split.store.files,
        examples=len(held_out.split),
        base=figures["base"],
        tuned=figures["tuned"],
        counts=counts,
        notes=held_out.notes + notes,
        judged="answers" if kind.has_label else "pairs",
    )
    if not kind.is_paired:
        add_divergence(evaluation, models, result, dict.fromkeys(SIDES, held_out.split))
    return evaluation, records


def _require_room(result: Result, held_out: HeldOut) -> None:
    config, longest = result.base.config(), int(held_out.split.store.lengths.max())
    limit = context_length(config)
    if limit and longest > limit and not getattr(config.get_text_config(), "rope_parameters", None):
        raise UnfitError(
            f"The data has {longest:,} tokens in a row, and the model {limit:,}. Add data.max_length={limit}."
        )


def _cases(
    result: Result, held_out: HeldOut, syntax: CallSyntax | None, settings: Settings
) -> tuple[list[Case], list[list[Task]], list[str]]:
    """Return the replies to generate, what is graded in each, and notes on them."""
    split, rows, references = held_out.conversations, settings.rows, result.recipe.evaluation.metrics
    every, truncated = cases_of(split, range(len(split))[:rows], held_out.paired, held_out.renderer, result.stops)
    graded = zip(every, tasks_of([read_reply(case.wanted, syntax) for case in every]), strict=True)
    chosen = [(case, tasks) for case, tasks in graded if tasks or references or settings.every_reply]
    cases = [case for case, _ in chosen]
    if settings.every_reply and not cases:
        cause = "--rows is 0" if rows == 0 else "the data has no whole reply, only plain or truncated text"
        raise UnfitError(f"--replies: there is nothing to generate, since {cause}.")
    if cases and metrics.reads_rows(references):
        try:
            metrics.require_known(references)
            add_rows(cases, split, held_out.paired, held_out.found, held_out.renderer)
            metrics.rehearse([name for name in references if name not in metrics.BUILT_IN], cases, syntax)
        except UnfitError as error:
            raise UnfitError(f"{error}\nTo go without the run's metrics, add evaluation.metrics=[].") from error
    notes = [f"{truncated:,} replies are truncated in the data, and not generated."] if truncated else []
    if syntax is None and held_out.split.store.contents.counts.get("with_tools"):
        notes.append("Tool calls are not graded: no known parser reads the calls of this chat template.")
    if cases and rows is not None and rows < len(split):
        notes.append(f"Replies are generated for the first {rows:,} of {len(split):,} examples.")
    if every and not cases:
        notes.append("Free text is not graded. Add evaluation.metrics=[rouge_l], or read it with --replies FILE.")
    return cases, [tasks for _, tasks in chosen], notes


def _sequences_by_source(held_out: HeldOut) -> dict[str, NDArray[np.bool_]]:
    """Mark each source's rows of `_log_probabilities`, where there are several sources."""
    split, names = held_out.split, source_names(held_out.found)
    if len(set(names)) < 2:
        return {}
    groups, widths = by_source(split, names), split.column("sequences")
    sizes = [len(own) if held_out.paired else int(widths[own].sum()) for own in groups.values()]
    return {f"loss/{name}": np.repeat(list(groups), sizes) == name for name in groups}


def _reference_scores(
    model: Any, result: Result, held_out: HeldOut, dtype: torch.dtype, notes: list[str]
) -> NDArray[np.float64] | None:
    """Score with the adapter that the run started from, if it had one."""
    if result.recipe.adapter.start_from is None:
        return None
    if not (path := result.run / START).is_file():
        notes.append(f"{path} is missing, so the reward is a gain over the base, and not over the first adapter.")
        return None
    keep_reference(model, load_file(path), model.device)
    with as_reference(model):
        return _log_probabilities(model, None, result, held_out, dtype)


def _log_probabilities(
    model: Any, thinking: Thinking | None, result: Result, held_out: HeldOut, dtype: torch.dtype
) -> NDArray[np.float64]:
    """[examples, sides, 3]: the sum over each sequence's target tokens, their number, and 1 if it is labelled bad."""
    split, device = held_out.split, model.device
    longest = max(len(sequence) for position in range(len(split)) for sequence in split[position])
    packed = capabilities_of(model.config).why_unpacked(longest) is None
    share = packed and result.recipe.execution.share_prefixes
    budget = MICRO_BATCH_TOKENS[device.type] // (thinking.tokens_per_token if thinking else 1)
    partitioning = Partitioning(1, budget, share, packed, held_out.paired, crossover=math.inf)
    scores: list[tuple[float, int, bool]] = []
    with scoring(model, dtype) as scorer, Activity("Scoring") as activity:
        for positions in _parts(held_out):
            for micro in partition([split[position] for position in positions], partitioning)[0]:
                activity.show(f"{len(scores):,} sequences")
                if thinking is not None:
                    sums = thinking.log_likelihoods(scorer, micro.sequences, share)
                else:
                    batch = Batch(micro.sequences, packed, share)
                    sums = per_sequence(scorer(batch, device)[0].to(torch.float64), batch).tolist()
                scores += [
                    (total, sequence.targets, not sequence.desirable)
                    for total, sequence in zip(sums, micro.sequences, strict=True)
                ]
    return np.array(scores).reshape(-1, held_out.kind.width, 3)


def _parts(held_out: HeldOut) -> list[list[int]]:
    """Cut the examples' positions into parts, source by source, since partitioning changes the order within one."""
    split, names = held_out.split, source_names(held_out.found)
    groups = by_source(split, names or [""] * len(split.store.files))
    return [own[at : at + _EXAMPLES_AT_ONCE] for own in groups.values() for at in range(0, len(own), _EXAMPLES_AT_ONCE)]


def _preferences(scores: NDArray[np.float64], base: NDArray[np.float64], by_gain: bool) -> dict[str, list[bool]]:
    """The reward is the objective's own: for DPO the gain over the base, and otherwise the mean log-probability."""
    means, gains = scores[..., 0] / scores[..., 1], scores[..., 0] - base[..., 0]
    likelier, gained = ((rewards[:, 0] > rewards[:, 1]).tolist() for rewards in (means, gains))
    return {"reward_accuracy": gained, "likelihood_accuracy": likelier} if by_gain else {"reward_accuracy": likelier}


def replies_to(models: Models, side: Side, result: Result, cases: list[Case], settings: Settings) -> list[Reply]:
    limit = settings.max_new_tokens or result.recipe.reply_limit
    requests, done = [Request(case.prompt_ids, limit or case.default_limit) for case in cases], itertools.count(1)
    with Activity("Generating") as activity:

        def show_progress(*_: object) -> None:
            activity.show(f"{next(done):,} of {len(cases):,} replies")

        return models.generate(side, requests, Decoding(result.stops), settings.batch_size, show_progress)
