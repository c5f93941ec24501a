"""The built-in functions that judge a reply's text. They run where users' functions do, so one that hangs is caught.

Each takes lists with a value for every reply: `texts` as they were written, and `answers` without the reasoning.
"""

import json
import re
from typing import Any, NoReturn

FINAL_ANSWER = re.compile(r"(?<!#)####(?!#)[ \t]*(\S[^\n]*)")
_PER_TOKEN = 0.01
_MARKED_MATH = re.compile(r"(?<!\\)\$.*\$|\\boxed|\\\(|\\\[|\n")
_PROSE = re.compile(r"(?<![\\{\w])[^\W\d_]{3,}")  # a word that is not LaTeX's


def math_equal(answers: list[str], references: list[str]) -> list[float | None]:
    """Ask Math-Verify whether each answer equals its reference. None where the reference holds no mathematics."""
    from math_verify import verify

    pairs = zip(map(_mathematics, references), map(_mathematics, answers), strict=True)
    return [float(verify(wanted, given)) if wanted else None for wanted, given in pairs]


def _mathematics(text: str) -> list[Any]:
    from math_verify import parse

    if final := FINAL_ANSWER.search(text.strip().rpartition("\n")[2]):
        text = final[1]
    if not _MARKED_MATH.search(text) and not _PROSE.search(text):  # without dollars, 2\sqrt{3} would be read as 2
        text = f"${text.strip().removeprefix('$').removesuffix('.')}$"
    return list(parse(text))


def valid_json(answers: list[str], keys: list[str]) -> list[float]:
    """Give 1 for an object with all of `keys`, or for an array if there are none. A bare 7 would be too easy."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    def is_valid(answer: str) -> bool:
        try:
            value = json.loads(answer, parse_constant=refuse)
        except (ValueError, RecursionError):
            return False
        return value.keys() >= set(keys) if isinstance(value, dict) else isinstance(value, list) and not keys

    return [float(is_valid(answer)) for answer in answers]


def regex(texts: list[str], pattern: str) -> list[float]:
    return [float(re.search(pattern, text) is not None) for text in texts]


def length(lengths: list[int], min_tokens: int, max_tokens: int | None) -> list[float]:
    """Take a hundredth off for each token by which a reply misses the range, which without an end is one length."""
    most = min_tokens if max_tokens is None else max_tokens
    return [min(0, count - min_tokens, most - count) * _PER_TOKEN for count in lengths]
