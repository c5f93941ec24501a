"""Read the column that says whether an answer is a good one, as KTO's data has it."""

import re
from typing import Any

from trainer.data.formats.leftovers import way_out
from trainer.data.formats.row import Row
from trainer.data.formats.values import folded, truth
from trainer.errors import RowError

_COLUMNS = ("label", "kto_tag", "desirable", "is_desirable", "correct", "is_correct", "thumbs_up")
# These are verdicts only where they are true or false, since they may as well be counts, grades or remarks.
_SAYS_GOOD = re.compile(
    r"(is_?)?(good|correct|valid|accepted|approved|passed|pass|success|successful|resolved|solved|verified|helpful)"
)
_YES_OR_NO = {"yes": True, "no": False}
_SAYS_BAD = re.compile(r"(is_?)?(bad|wrong|incorrect|invalid|undesirable|failed)|is_?rejected|thumbs_down")
_WORDS = {"desirable": True, "undesirable": False, "good": True, "bad": False, "correct": True, "incorrect": False}
_SIGNED = {"+1": True, "-1": False, "-1.0": False, "−1": False}
# Each of these may be a verdict on the answer, or the class of the question, unless data.columns.label says which.
_UNCLEAR = dict.fromkeys(("yes", "positive", "chosen", "accepted", "right"), True)
_UNCLEAR |= dict.fromkeys(("no", "negative", "rejected", "wrong"), False)


def verdict_of(row: Row) -> bool | None:
    """Return whether the row's answer is labelled good, or None. A label like "geography" is no verdict."""
    named, left = row.columns.get("label"), row.left()
    if not (named or left):
        return None
    if named is not None and folded(named) not in row.present:
        raise RowError(f'data.columns.label names "{named}", and the row has {row.listed()}')
    for name in (name for name in ((folded(named),) if named else _COLUMNS) if name in left):
        value = row.given[name]
        word = folded(value) if isinstance(value, str) else None
        verdict = (_WORDS | _UNCLEAR if named else _WORDS).get(word or "", truth(value))
        verdict = _SIGNED.get(str(value).strip(), verdict)
        if verdict is not None:
            row.take(name)
            return verdict
        is_number = isinstance(value, int | float) or (word or "").lstrip("_").replace(".", "").isdigit()
        if named or is_number or word in _UNCLEAR:
            raise RowError(f'"{name}" is {value!r}; expected true for a good answer, or false. {way_out(name)}')
    if named:
        return None
    flags = {name: flag for name, value in row.left().items() if (flag := flag_in(name, value)) is not None}
    row.used |= flags.keys()
    return all(flags.values()) if flags else None


def flag_in(name: str, value: Any) -> bool | None:
    """Return whether a column like `is_good` or `failed` says that its row is good, and None for any other column."""
    is_inverse = _SAYS_BAD.fullmatch(name) is not None
    if not (is_inverse or _SAYS_GOOD.fullmatch(name)):
        return None
    said = _YES_OR_NO.get(str(value).strip().lower(), truth(value))
    return None if said is None else said != is_inverse
