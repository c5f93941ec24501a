"""Answer every row of a file or a list, in order, for `trainer predict` and `Run.predict`."""

import json
import math
from array import array
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainer.console import Activity, say, warn
from trainer.data import sources
from trainer.data.prepare import PROBLEMS_LISTED
from trainer.data.streams import values_of
from trainer.errors import RowError, UnfitError
from trainer.evaluation.held_out import data_with_file
from trainer.generation.generate import Decoding, PromptTooLongError, Reply, Request, room_after
from trainer.inference.journal import Journal
from trainer.inference.prompts import Asker
from trainer.inference.result import Result
from trainer.inference.workers import Job, answer
from trainer.recipe.schema import Source
from trainer.storage.files import file_digest, value_digest


@dataclass(frozen=True)
class Settings:
    base: bool = False
    system: str | None = None
    think: bool | None = None  # None is as in training
    temperature: float = 0.0
    seed: int | None = None  # None is the recipe's
    max_new_tokens: int = 1024
    column: str = "reply"
    # These change no reply:
    batch_size: int | None = None
    nproc: int | None = None


def predict_rows(result: Result, rows: Iterable[Any], settings: Settings) -> list[dict[str, Any]]:
    """Return each row with its reply. A row that is a string is a user's message."""
    placed = [(f"rows[{at}]", row) for at, row in enumerate(rows)]
    values, requests = _read(result, placed, data_with_file(result, "rows").eval_sources()[0], settings)
    replies: dict[int, str] = {}
    _answer(result, requests, settings, replies.__setitem__, len(values))
    return [row | {settings.column: replies.get(index)} for index, row in enumerate(values)]


def predict_file(result: Result, data: str, output: Path, settings: Settings) -> None:
    """Write a JSON line for each row of `data`. After a stop, the same call generates only what is missing."""
    if output.is_dir() or output.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise UnfitError(f"--output: {output} cannot take JSON lines. Name a file like predictions.jsonl.")
    [source] = data_with_file(result, data).eval_sources()
    found = sources.find(source, "--data", {})
    if not found.files:
        raise UnfitError(f"--data: {data} has no test or validation split. Add data.eval_split=NAME.")
    if found.note:
        say(found.note)
    rows, requests = _read(result, values_of(found, result.recipe.data.text_unit), source, settings)
    if not rows:
        raise UnfitError(f"--data: {data} has no rows.")
    about = {
        "run": [result.manifest.id, result.step, result.recipe.model.dtype, result.recipe.model.quantization],
        "data": [file_digest(file.path) for file in found.files],
        "prompts": value_digest([value_digest(list(request.prompt)) for request in requests.values()]),
    } | asdict(settings)
    about = {key: value for key, value in about.items() if key not in ("batch_size", "nproc")}

    def line(index: int, reply: str | None) -> str:
        return json.dumps(_finite(rows[index]) | {settings.column: reply}, ensure_ascii=False, default=str)

    with Journal(output, about, len(rows), line) as journal:
        missing = journal.missing()
        if len(missing) < len(rows):
            say(f"{output} has replies to {len(rows) - len(missing):,} of {len(rows):,} rows already.")
        for index in sorted(set(missing) - requests.keys()):
            journal.add(index, None)
        _answer(result, {at: requests[at] for at in missing if at in requests}, settings, journal.add, len(rows))
    if missing:
        say(f"Wrote {len(rows):,} rows to {output}")


def _finite(value: Any) -> Any:
    """Replace a table's NaN and infinities, which JSON lacks, by null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _read(
    result: Result, placed: Iterable[tuple[str, Any]], source: Source, settings: Settings
) -> tuple[list[dict[str, Any]], dict[int, Request]]:
    """Check and render every row before the model is loaded. Return the rows, and a request for each good one."""
    source = source if settings.system is None else source.model_copy(update={"system": settings.system})
    plain = Source(path="rows", system=source.system)
    asker, config = Asker(result, settings.think), result.base.config()
    seed = result.recipe.training.seed if settings.seed is None else settings.seed
    rows, requests, problems = [], {}, []
    with Activity("Reading") as activity:
        for index, (place, row) in enumerate(placed):
            is_text = isinstance(row, str)
            row = {"prompt": row} if is_text else row
            rows.append(row if isinstance(row, dict) else {"messages": row})
            if settings.column in rows[-1]:
                raise UnfitError(f'{place} has a column "{settings.column}" already. Name another with --column.')
            try:
                ids = asker.prompt_ids(row, plain if is_text else source)
                limit = min(settings.max_new_tokens, room_after(ids, config))
                requests[index] = Request(array("i", ids), limit, key=(seed, index))
            except (RowError, PromptTooLongError) as error:
                problems.append(f"{place}: {str(error).rstrip('.')}.")
            activity.show(f"{index:,} rows")
    if problems:
        listed = "\n".join(problems[:PROBLEMS_LISTED])
        if result.recipe.data.on_bad_row == "error" or not requests:
            advice = "Fix them, or add data.on_bad_row=skip, which gives them a null reply." * bool(requests)
            raise UnfitError(f"{listed}\n{len(problems):,} of {len(rows):,} rows cannot be answered. {advice}".strip())
        warn(f"{len(problems):,} rows cannot be answered, and get a null reply:\n{listed}")
    return rows, requests


def _answer(
    result: Result, requests: dict[int, Request], settings: Settings, keep: Callable[[int, str], None], total: int
) -> None:
    if not requests:
        return
    top_p, top_k = result.generation.get("top_p") or 1.0, result.generation.get("top_k") or 0
    decoding = Decoding(result.stops, settings.temperature, top_p, top_k)
    job = Job("base" if settings.base else "tuned", decoding, settings.batch_size)
    done, cut_off = total - len(requests), 0
    say(f"Answering {len(requests):,} rows with the {job.side} model")
    with Activity("Predicting") as activity:

        def on_reply(index: int, reply: Reply) -> None:
            nonlocal done, cut_off
            keep(index, result.decode(reply.ids))
            done, cut_off = done + 1, cut_off + (not reply.stopped)
            activity.show(f"{done:,} of {total:,} rows")

        answer(result, job, requests, on_reply, settings.nproc)
    if cut_off:
        warn(f"{cut_off:,} of {len(requests):,} replies were cut off (see --max-new-tokens).")
