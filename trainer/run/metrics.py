"""metrics.jsonl: a line for every optimizer step and every evaluation."""

import json
from pathlib import Path
from typing import Any

from trainer.console import warn
from trainer.storage.files import write_whole

Line = dict[str, Any]
NAME = "metrics.jsonl"
SAMPLES = "samples"  # the key of a few replies in a line


def read_metrics(run: Path) -> list[Line]:
    """Read the lines, but for a last one that is cut off, by a kill or because it is being written."""
    path = run / NAME
    lines = []
    for number, text in enumerate(path.read_bytes().split(b"\n")[:-1] if path.is_file() else [], 1):
        try:
            line = json.loads(text)
            int(line["step"])
            lines.append(line)
        except (ValueError, KeyError, TypeError):
            warn(f"{path}:{number} is damaged, and left out.")
    return lines


def append(run: Path, line: Line) -> None:
    with (run / NAME).open("a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")


def rewind(run: Path, step: int) -> None:
    """Drop the lines past a checkpoint, since those steps are about to be taken again."""
    write_whole(run / NAME, "".join(json.dumps(line) + "\n" for line in read_metrics(run) if line["step"] <= step))


def is_evaluation(line: Line) -> bool:
    """Tell an evaluation from a step. A run that learns from rewards has no held-out loss, but always has replies."""
    return "eval_loss" in line or "eval_cut_off" in line


def evaluations(lines: list[Line]) -> list[Line]:
    return [line for line in lines if is_evaluation(line)]


def losses(lines: list[Line]) -> dict[int, float]:
    return {line["step"]: line["loss"] for line in lines if "loss" in line}


def without_text(run: Path) -> bytes:
    """Return the file for an upload. Objectives and callbacks may log text of the data, so only numbers stay."""
    lines = (
        {key: value for key, value in line.items() if isinstance(value, int | float) or key == "strategy"}
        for line in read_metrics(run)
    )
    return "".join(json.dumps(line) + "\n" for line in lines).encode()
