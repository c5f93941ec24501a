"""Compare two answers by Math-Verify, after marking the formulas that it would otherwise read only in part."""

import math
from functools import lru_cache
from typing import Any

import regex

from trainer.rewards.numbers import in_plain_signs

_FINAL_ANSWER = regex.compile(r"(?<!#)####(?!#)[ \t]*(\S[^\n]*)")
_TAGGED = regex.compile(r"<answer>(.*?)</answer>", regex.DOTALL)
_BRACED = r"(?P<braced>\{(?:[^{}]++|(?&braced))*+\})"
# A pair of single dollars is Pandoc's: no space within either, and no digit after the second. Others are money.
_MARKED = regex.compile(
    rf"\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)|(?<!\\)\$(?! )[^$\n]+(?<![ \\])\$(?!\d)|\\boxed ?{_BRACED}", regex.DOTALL
)
_ROOT = regex.compile(r"(?:(?<![\\\p{L}])sqrt|√) ?(?:(?P<inner>\((?:[^()]++|(?&inner))*+\))|(?P<atom>\d*\.?\d+|\p{L}))")
_WORD = regex.compile(r"(?<![\\{\p{L}])(?!(?:sin|cos|tan|log|ln|exp)\b)\p{L}{2,}|\p{Lo}|^(?:a|A|I|i\.e\.|e\.g\.),?$")
_FORMULA = regex.compile(r"[\\^]|\d[a-z:]\d|\d ?[a-z]\b|\b[a-z] ?[-+*/] ?\d|\d ?[-+*/] ?[a-z]\b|\d!\d")
_EITHER = regex.compile(r"(?<![\w.,])(-?[\d.,/]*\d),? or (?:maybe |perhaps )?(-?[\d.,/]*\d)")
_PLACES = 6  # Math-Verify's own rounding, by which 0.333333 is 1/3


def final_answer(text: str) -> str | None:
    """Return what follows #### in the last line. On an earlier line, that is a Markdown heading."""
    found = _FINAL_ANSWER.search(text.strip().rpartition("\n")[2])
    return found[1] if found else None


def last_marked_answer(text: str) -> str | None:
    """Return what follows the last #### in any line."""
    found = _FINAL_ANSWER.findall(text)
    return found[-1] if found else None


def are_equal(answer: str, reference: str) -> bool | None:
    """Return None where the reference holds no mathematics."""
    from math_verify import verify

    expected, given = _parsed(reference), _parsed(answer)
    if not expected:
        return None
    return bool(given) and bool(verify(expected, given, float_rounding=_places(expected[0], given[0])))


def _places(*values: Any) -> int:
    """Return the decimal places that are compared: all of two decimals, and enough to tell small numbers apart."""
    numbers = [value for value in values if getattr(value, "is_Number", False) and value.is_finite]
    are_decimals = len(numbers) == len(values) and all(number.is_Float or number.is_Integer for number in numbers)
    smallest = min((abs(number) for number in numbers if number != 0), default=1)
    zeros = -math.floor(math.log10(float(smallest) or 1e-300)) if smallest < 1 else 0
    return 12 + zeros if are_decimals else max(_PLACES, 3 + zeros)


@lru_cache(maxsize=1024)
def _parsed(text: str) -> list[Any]:
    from math_verify import parse

    tagged = _TAGGED.findall(text)
    text = tagged[-1] if tagged else final_answer(text) or text
    text = _as_latex(in_plain_signs(text.strip()))
    if not _MARKED.search(text) and "\n" not in text and not any(map(_WORD.search, text.split())):
        text = f"${_without_money(text).removesuffix('.')}$"
    else:
        text = _with_formulas_marked(text)
    # Where the final answer cannot be read, an earlier number must not stand in for it.
    return list(parse(text, extraction_mode="first_match"))


def _as_latex(text: str) -> str:
    """Rewrite roots, powers, pi and exponents from the way that programs write them."""
    while (found := _ROOT.search(text)) is not None:
        inside = found["atom"] or found["inner"][1:-1]
        text = rf"{text[: found.start()]}\sqrt{{{inside}}}{text[found.end() :]}"
    text = regex.sub(r"(?<![\\\p{L}])pi\b|π", r"\\pi ", text)
    text = regex.sub(r"(?<=[\w)])\*\*(?=[\w(-])", "^", text)
    text = regex.sub(r"(?<=\d)[eE]([-+]?\d+)\b", lambda found: rf"\times10^{{{found[1].lstrip('+')}}}", text)
    return regex.sub(r"\^(\d\d+)", r"^{\1}", text).replace("×", r"\times ")


def _without_money(text: str) -> str:
    return regex.sub(r"\\?\p{Sc}", "", text)


def _with_formulas_marked(text: str) -> str:
    """Put dollars around the formulas in prose. Without them, 5\\sqrt{2} or 2x+1 would be read as its first number."""
    pieces, done = [], 0
    for found in _MARKED.finditer(text):
        pieces += [_marked_prose(text[done : found.start()]), found[0]]
        done = found.end()
    return "".join([*pieces, _marked_prose(text[done:])])


def _marked_prose(prose: str) -> str:
    prose = regex.sub(r"[\p{Lo}\u3000-\u303f\uff0c\uff1a]+", r" \g<0> ", _without_money(prose))  # Chinese has no spaces
    pieces, run = [], ""
    for piece in [*regex.split(r"(\s+|(?<=\p{L}:))", prose), "\n"]:
        if "\n" in piece or _WORD.search(piece):
            pieces += [_marked_run(run), piece]
            run = ""
        else:
            run += piece
    return _EITHER.sub(r"$\1$ or $\2$", "".join(pieces[:-1]))  # a set, so that a guess at both gets nothing


def _marked_run(run: str) -> str:
    """Mark a stretch without words, if it is more than a plain number."""
    if not _FORMULA.search(run):
        return run
    return regex.sub(r"^([\s:,]*)(.+?)([\s.,;:!?]*)$", r"\1$\2$\3", run)
