"""Score replies with built-in graders and users' functions, which have the signature of TRL's reward functions."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import xxhash

from trainer.console import complain, redact
from trainer.data.cases import Case, decoded
from trainer.data.examples import Message
from trainer.errors import TrainerError, UnfitError
from trainer.generation.replies import CallSyntax, calls_of, read_reply
from trainer.recipe import rewards as named
from trainer.recipe.credentials import expanded
from trainer.recipe.rewards import BUILT_IN, Reward
from trainer.rewards import graders, grading
from trainer.rewards.worker import Call, Fault, Returned, Worker

if TYPE_CHECKING:
    from trainer.generation.generate import Reply

KEY = "evaluation.metrics"
Scores = dict[str, list[float | None]]  # by metric, for each reply; None where the metric does not judge it
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")  # kana and Han characters count singly
_MATH_SECONDS = 30
_SAMPLE_CHARACTERS = 1000


@dataclass(frozen=True)
class Completion:
    text: str  # without the stop token
    ids: Sequence[int]  # likewise
    stop: int | None = None
    plain: str | None = None  # the text without special tokens
    parsed: bool = False  # the tokenizer has a response template, so TRL too takes reasoning and calls out of the text

    @classmethod
    def of(cls, tokenizer: Any, reply: "Reply") -> Self:
        plain = tokenizer.decode(reply.ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        parsed = getattr(tokenizer, "response_template", None) is not None
        return cls(decoded(tokenizer, reply.ids), reply.ids, reply.stop, plain, parsed)


Batch = Sequence[tuple[Case, Completion]]
"""The replies that a user's function gets in one call."""


@dataclass
class Verdict:
    """What the functions made of one batch."""

    scores: Scores = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)  # what they logged
    extras: dict[str, list[str]] = field(default_factory=dict)


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    # Its own tokenizer drops all but ASCII, and would give a perfect Russian reply zero.
    return RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=lambda text: _WORD.findall(text.casefold())))


def _rouge_l(wanted: Message, given: Message) -> float | None:
    return None if calls_of(wanted) else _rouge().score(wanted["content"], given["content"])["rougeL"].fmeasure


def _tool_call_correct(wanted: Message, given: Message) -> float | None:
    return grading.mark("tool_arguments_correct" if calls_of(wanted) else "no_call_correct", wanted, given)


_COMPARISONS: dict[str, Callable[[Message, Message], float | None]] = {
    **{name: partial(grading.mark, name) for name in grading.MARKS},
    "tool_call_correct": _tool_call_correct,
    "rouge_l": _rouge_l,
}


class Judge:
    """Scores batches of replies. A function that fails, hangs or returns NaN raises a TrainerError that names the row.

    `key` is the recipe key, for messages, and `seconds` is the limit for one call.
    """

    def __init__(
        self, rewards: Sequence[Reward], key: str, syntax: CallSyntax | None = None, seconds: float = 600
    ) -> None:
        self.rewards, self._key, self._syntax, self._seconds = rewards, key, syntax, seconds
        self._worker = Worker()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    def require_importable(self) -> None:
        for reward in self.rewards:
            for fault in () if reward.is_built_in else self._worker.run(reward.name, self._key, [], self._seconds):
                assert isinstance(fault, Fault)
                raise UnfitError(f"{self._key}: {fault.cause}")

    def score(
        self,
        batches: Sequence[Batch],
        step: int = 0,
        steps: int = 1,
        columns: Iterable[str] = (),
        poll: Callable[[], None] = lambda: None,
    ) -> list[Verdict]:
        """`step` of `steps` have been taken. `poll` is called often while a function runs, and may raise.

        A row gets None for each of `columns`, and of the other rows' columns, that it lacks.
        """
        names = sorted(set(columns).union(*(case.row for batch in batches for case, _ in batch)))
        verdicts = [Verdict() for _ in batches]
        given = [[read_reply(completion.text, self._syntax) for _, completion in batch] for batch in batches]
        for reward in self.rewards:
            if reward.name in _COMPARISONS:
                found = [self._compare(reward, *both) for both in zip(batches, given, strict=True)]
            elif reward.name == "math_equal":
                found = self._math_equal(reward, batches, given, poll)
            else:
                state = SimpleNamespace(global_step=step, max_steps=steps)
                calls = [self._call(reward, *both, names, state) for both in zip(batches, given, strict=True)]
                found = self._run(reward, calls, batches, poll)
            for verdict, returned in zip(verdicts, found, strict=True):
                verdict.scores[reward.figure] = returned.values
                verdict.metrics |= returned.metrics
                verdict.extras |= returned.extras
        return verdicts

    def _wanted(self, reward: Reward, case: Case) -> Message | None:
        """Return the answer to compare with, or None for a row that has none."""
        if column := reward.options.get("column"):
            value = case.row.get(str(column))
            return None if value in (None, "") else read_reply(str(value), None)
        return read_reply(case.wanted, self._syntax) if case.wanted else None

    def _compare(self, reward: Reward, batch: Batch, given: list[Message]) -> Returned:
        pairs = zip((self._wanted(reward, case) for case, _ in batch), given, strict=True)
        return Returned([None if wanted is None else _COMPARISONS[reward.name](wanted, own) for wanted, own in pairs])

    def _math_equal(
        self, reward: Reward, batches: Sequence[Batch], given: list[list[Message]], poll: Callable[[], None]
    ) -> list[Returned]:
        """Call for one reply at a time. A tower of powers can outlast the library's own limit, and is then wrong."""
        found = [Returned([None] * len(batch)) for batch in batches]
        calls = {
            (number, at): Call(1, {"answers": [given[number][at]["content"]], "references": [wanted["content"]]})
            for number, batch in enumerate(batches)
            for at, (case, _) in enumerate(batch)
            if (wanted := self._wanted(reward, case))
        }
        while places := list(calls):
            for result in self._worker.run(_reference(reward), self._key, [*calls.values()], _MATH_SECONDS, poll):
                if not isinstance(result, Fault):
                    (number, at), value = places[result[0]], result[1].values[0]
                elif result.call is None or not result.ended:
                    raise TrainerError(f"{self._key}: {result.cause}")
                else:
                    (number, at), value = places[result.call], 0.0
                    complain(f"math_equal could not work out a reply to {batches[number][at][0].source}. It gets 0.")
                found[number].values[at] = value
                del calls[number, at]
        return found

    def _call(
        self, reward: Reward, batch: Batch, given: list[Message], names: list[str], state: SimpleNamespace
    ) -> Call:
        cases, made = [case for case, _ in batch], [completion for _, completion in batch]
        if reward.is_built_in:
            keywords = {
                "texts": [completion.text for completion in made],
                "answers": [message["content"] for message in given],
                "lengths": [len(completion.ids) for completion in made],
            }
            return Call(len(batch), keywords | reward.settings())
        answers = [(self._wanted(Reward(name=reward.name), case) or {}).get("content") for case in cases]
        own = {
            "prompts": [case.prompt for case in cases],
            "completions": [_as_in_trl(*both, message) for both, message in zip(batch, given, strict=True)],
            "completion_ids": [[*one.ids, *([] if one.stop is None else [one.stop])] for one in made],
            "trainer_state": state,
        }
        columns = {name: [case.row.get(name) for case in cases] for name in names}
        seed = xxhash.xxh32_intdigest(repr((state.global_step, cases[0].prompt_ids, own["completion_ids"])).encode())
        return Call(len(batch), {"references": answers} | columns | expanded(reward.options) | own, seed)

    def _run(
        self, reward: Reward, calls: list[Call], batches: Sequence[Batch], poll: Callable[[], None]
    ) -> list[Returned]:
        found = {}
        for result in self._worker.run(_reference(reward), self._key, calls, self._seconds, poll) if calls else ():
            if not isinstance(result, Fault):
                found[result[0]] = result[1]
                continue
            batch = [] if result.call is None else batches[result.call]
            rows = {case.source for case, _ in (batch if result.reply is None else [batch[result.reply]])}
            raise TrainerError(
                f"{self._key}: {result.cause}" + (f"\nThe row is {min(rows)}." if len(rows) == 1 else "")
            )
        return [found[number] for number in range(len(calls))]


def _reference(reward: Reward) -> str:
    return f"{graders.__name__}:{reward.name}" if reward.is_built_in else reward.name


def _as_in_trl(case: Case, completion: Completion, message: Message) -> str | list[Message]:
    plain = completion.text if completion.plain is None else completion.plain
    return plain if isinstance(case.prompt, str) else [message if completion.parsed else message | {"content": plain}]


def joined(verdicts: Iterable[Verdict]) -> Scores:
    scores: Scores = defaultdict(list)
    for verdict in verdicts:
        for name, values in verdict.scores.items():
            scores[name] += values
    return dict(scores)


def means(scores: Scores) -> dict[str, float]:
    """Average each metric over the replies that it judged. One that judged none is left out."""
    judged = {name: [value for value in values if value is not None] for name, values in scores.items()}
    return {name: sum(values) / len(values) for name, values in judged.items() if values}


def sample_of(tokenizer: Any, batch: Batch, verdict: Verdict, at: int) -> dict[str, Any]:
    """Describe one reply of a batch for metrics.jsonl, with the end of its prompt."""
    case, completion = batch[at]
    extras = {name: values[at] for name, values in verdict.extras.items() if len(values) == len(batch)}
    return {
        "source": redact(case.source),
        "prompt": redact(decoded(tokenizer, case.prompt_ids))[-_SAMPLE_CHARACTERS:],
        "wanted": redact(case.wanted)[:_SAMPLE_CHARACTERS],
        "reply": redact(completion.text)[:_SAMPLE_CHARACTERS],
        "scores": {name: values[at] for name, values in verdict.scores.items()},
    } | ({"extras": {name: redact(text)[:_SAMPLE_CHARACTERS] for name, text in extras.items()}} if extras else {})


def name_of(reference: str) -> str:
    return reference.rpartition(":")[2]


def reads_rows(references: Sequence[str]) -> bool:
    return any(reference not in BUILT_IN for reference in references)


def _metrics(references: Sequence[str]) -> list[Reward]:
    try:
        return [named.checked(reference) for reference in references]
    except ValueError as error:
        raise UnfitError(f"{KEY}: {error}.") from error


def score(
    references: Sequence[str],
    cases: Sequence[Case],
    completions: Sequence[Completion],
    syntax: CallSyntax | None,
    seconds: float = 600,
) -> Scores:
    """Score with `evaluation.metrics`, each of which gets all replies in one call."""
    with Judge(_metrics(references), KEY, syntax, seconds) as judge:
        return judge.score([list(zip(cases, completions, strict=True))])[0].scores


def require_known(references: Sequence[str]) -> None:
    with Judge(_metrics(references), KEY) as judge:
        judge.require_importable()


def rehearse(references: Sequence[str], cases: Sequence[Case], syntax: CallSyntax | None) -> None:
    """Score the data's own answers, so that a faulty metric is found before any model is loaded."""
    if not cases:
        raise UnfitError(f"{KEY}: the held-out data has no reply to generate, only plain text. Take the metrics out.")
    try:
        scores = score(references, cases, [Completion(case.wanted, case.wanted_ids) for case in cases], syntax)
    except TrainerError as error:
        raise UnfitError(f"{error}\nIt was tried with the held-out data's own answers as completions.") from error
    if idle := [name for name in references if name in BUILT_IN and name not in means(scores)]:
        raise UnfitError(
            f"{KEY}: {idle[0]} applies to none of the {len(cases):,} held-out replies. Take it out, or raise "
            "evaluation.rows."
        )
