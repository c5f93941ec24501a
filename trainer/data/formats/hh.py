"""Convert the transcripts of Anthropic's HH-RLHF, in which `chosen` and `rejected` are each one text of turns."""

import re

from trainer.data.formats.values import Fields

NAME = "HH transcripts"
_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def convert(row: Fields) -> Fields | None:
    if "chosen" not in row:
        return None
    sides = {side: row.get(side) for side in ("chosen", "rejected")}
    if not all(isinstance(text, str) and re.match(r"\s*Human:.*\n\nAssistant:", text, re.S) for text in sides.values()):
        return None
    return row | {side: _messages(str(text)) for side, text in sides.items()}


def _messages(transcript: str) -> list[Fields]:
    pieces = _TURN.split(transcript)[1:]
    return [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]
