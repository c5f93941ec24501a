"""examples.json: the first few training examples as text, so that a report needs neither data nor tokenizer."""

from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from trainer.console import redact, warn
from trainer.recipe.objectives import EXAMPLE_KINDS
from trainer.storage.files import write_whole

NAME = "examples.json"
_EXAMPLES = 3
Names = Callable[[Any], Sequence[str]]


class Shown(BaseModel):
    source: str
    tokens: int
    trained_tokens: int
    spans: list[tuple[str, bool]]  # text, and whether it is trained


_FILE = TypeAdapter(list[Shown])


def write_examples(run: Path, train: Any, tokenizer: Any, paired: bool, names: Names | None = None) -> None:
    """Write the first examples of the training split `train`. `names` says what an example's sequences are."""
    if (run / NAME).exists() and _read(run) is None:
        warn(f"{run / NAME} is not this run's, and is left alone. The report will show no examples.")
        return
    shown = []
    for position in range(min(_EXAMPLES, len(train))):
        example = train[position]
        called = names(example) if names else EXAMPLE_KINDS["pair"].sides if paired else [""] * len(example)
        for name, sequence in zip(called, example, strict=True):
            source = f"{train.source(position)} ({name})" if name else train.source(position)
            spans = _spans(sequence.ids.tolist(), sequence.trained.tolist(), tokenizer)
            shown.append(
                Shown(source=redact(source), tokens=len(sequence), trained_tokens=sequence.targets, spans=spans)
            )
    try:
        write_whole(run / NAME, _FILE.dump_json(shown).decode() + "\n")
    except OSError as error:
        warn(f"{run / NAME} cannot be written ({error.strerror}), so the report will show no examples.")


def _spans(ids: Sequence[int], trained: Sequence[bool], tokenizer: Any) -> list[tuple[str, bool]]:
    return [
        (redact(tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)), is_trained)
        for is_trained, run in groupby(zip(ids, trained, strict=True), key=lambda token: token[1])
    ]


def _read(run: Path) -> list[Shown] | None:
    try:
        return _FILE.validate_json((run / NAME).read_bytes())
    except ValidationError:
        return None


def read_examples(run: Path) -> list[Shown]:
    if not (run / NAME).is_file():
        return []
    shown = _read(run)
    if shown is None:
        warn(f"{run / NAME} is damaged, and left out.")
    return shown or []
