"""What a row becomes: first one of a few kinds of content, then tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.recipe.objectives import ExampleKind

Message = dict[str, Any]
"""In the form that chat templates take, plus "trained", which is False for an assistant turn of weight 0."""

Tool = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool]
    template_arguments: dict[str, Any] = field(default_factory=dict)  # the row's `chat_template_kwargs`


@dataclass(frozen=True)
class Pair:
    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    tools: list[Tool]
    template_arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Labelled:
    """A conversation whose answer is marked good or bad, as KTO takes them. SFT trains on the good ones."""

    conversation: Conversation
    desirable: bool


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Segments:
    """Text with no chat template, of which only some is trained."""

    text: str
    spans: list[tuple[int, int]]  # the characters that are trained


@dataclass(frozen=True)
class Medium:
    """A run of placeholder tokens that stands for one image, or for another input that is not text."""

    start: int
    length: int
    digest: int  # 64 bits of a hash of its content


@dataclass(frozen=True)
class Tokens:
    """One sequence, with all that belongs to it. Cut it by indexing and extend it with `join`, which lose nothing."""

    ids: NDArray[np.int64]  # [tokens]
    trained: NDArray[np.bool_]  # [tokens] the targets, each predicted from those before it; never the first
    # [tokens] what a sampler whose arithmetic is its own gave each target; zero elsewhere
    sampler_log_probabilities: NDArray[np.float32] | None = None
    media: tuple[Medium, ...] = ()
    advantage: float = 0.0  # of a sampled reply, within its group
    desirable: bool = True  # False where its targets are an answer that is labelled bad

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice | NDArray[np.int64]) -> "Tokens":
        """Keep the tokens at these rising positions. A medium stays or goes whole, and cutting one is an error."""
        sampled = self.sampler_log_probabilities
        return Tokens(
            self.ids[part],
            self.trained[part],
            None if sampled is None else sampled[part],
            _media_at(self.media, np.arange(len(self))[part]) if self.media else (),
            self.advantage,
            self.desirable,
        )

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.trained))

    @property
    def token_keys(self) -> NDArray[np.int64]:
        """Give what tells tokens apart: the id, or for a placeholder a negative number that stands for its medium.

        Compare these and never `ids`, in which two images of one size look the same.
        """
        if not self.media:
            return self.ids
        keys = self.ids.copy()
        for medium in self.media:
            keys[medium.start : medium.start + medium.length] = -1 - (medium.digest >> 1)
        return keys


def _media_at(media: tuple[Medium, ...], positions: NDArray[np.int64]) -> tuple[Medium, ...]:
    kept = []
    for medium in media:
        first, end = np.searchsorted(positions, [medium.start, medium.start + medium.length]).tolist()
        if end - first == medium.length:
            kept.append(replace(medium, start=first))
        elif end > first:
            raise ValueError(f"the cut goes through the medium at token {medium.start}")
    return tuple(kept)


def join(*parts: Tokens) -> Tokens:
    """Put sequences one after another. The advantage and the label are those of the last, which holds the answer."""
    media: list[Medium] = []
    length = 0
    for part in parts:
        media += [replace(medium, start=length + medium.start) for medium in part.media]
        length += len(part)
    given = [part.sampler_log_probabilities for part in parts]
    sampled = None
    if any(own is not None for own in given):
        filled = zip(parts, given, strict=True)
        sampled = np.concatenate([np.zeros(len(part), np.float32) if own is None else own for part, own in filled])
    return replace(
        parts[-1],
        ids=np.concatenate([part.ids for part in parts]),
        trained=np.concatenate([part.trained for part in parts]),
        sampler_log_probabilities=sampled,
        media=tuple(media),
    )


Content = Conversation | Pair | Labelled | Document | Segments | Tokens


@dataclass(frozen=True)
class Example:
    """The sequences that one row or one sampled episode gives, which are always trained in the same step.

    Most have one. A pair has its chosen and its rejected, and a conversation one for each time that its template
    rewrites earlier turns.
    """

    sequences: tuple[Tokens, ...]

    @classmethod
    def of(cls, *sequences: Tokens) -> "Example":
        return cls(sequences)

    def __iter__(self) -> Iterator[Tokens]:
        return iter(self.sequences)

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: int) -> Tokens:
        return self.sequences[index]


@dataclass(frozen=True)
class Group:
    """The examples that were sampled for one prompt. Like an example, it iterates over its sequences."""

    examples: tuple[Example, ...]

    def __iter__(self) -> Iterator[Tokens]:
        return (sequence for example in self.examples for sequence in example)


StepItem = Example | Group
"""What `training.batch_size` counts: a prepared example, or the group that was sampled for a prepared prompt."""


def sequence_names(kind: ExampleKind, example: Example) -> list[str]:
    """Name each of an example's sequences for a reader: by its side or its label, or else with nothing."""
    if kind.has_label:
        return ["good" if sequence.desirable else "bad" for sequence in example]
    return list(kind.sides) or [""] * len(example)
