"""Read a reference that may give several answers, any of which is right."""

from decimal import Decimal
from typing import Any

# Where verl, SQuAD, TriviaQA and a chat message keep the answers, within an object.
_KEYS = ("ground_truth", "target", "answers", "answer", "value", "aliases", "text", "content")


def answers_in(value: Any) -> list[str]:
    """Return the right answers as text. An object with several keys, none of which is known, has none."""
    if isinstance(value, list):
        return [answer for item in value for answer in answers_in(item)]
    if isinstance(value, dict):
        keys = list(value) if len(value) == 1 else [key for key in _KEYS if key in value]
        return answers_in([value[key] for key in keys])
    if isinstance(value, float):
        number = Decimal(str(value))
        return [format(number, "f")] if number.is_finite() else []
    return [str(value)] if value is not None and str(value).strip() else []
