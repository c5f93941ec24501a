"""Find and compare the numbers in a text, as models write them in prose, Markdown and LaTeX."""

import unicodedata
from decimal import Decimal
from fractions import Fraction

import regex

_SIGNS = str.maketrans("\u2212\u2013\uff0d\uff0e\uff0f\u2044\u066b\u066c\u2019", "---.//.,'")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_DIGIT_GROUP = regex.compile(r"(?<=(?<![\d.])\d{1,3})(?:\\[,;: ]|[ '~\u00a0\u2009\u202f])(?=\d{3}(?![\d/]))")
_EMPHASIS = regex.compile(r"(?<![A-Za-z\d)])\*{1,3}(?=[^\s*])(.+?)(?<=[^\s*])\*{1,3}(?![A-Za-z\d(])|`+([^`\n]+)`+")
_LATEX_FRACTION = regex.compile(r"\\[dtc]?frac\s*(?|\{\s*(-?[\d.,]+)\s*\}|(\d))\s*(?|\{\s*([\d.,]+)\s*\}|(\d))")
_UNIT_POWER = regex.compile(r"(?<=(?:\b|\d)(?:[ckm]?m|in|ft|yd|mi|s|units?)\}?)\^(?:\{-?\d\}|-?\d)|\^\{?\\circ\}?")
_MINUS = r"(?<![\p{LC}\d)\]}%-])-"  # and not a hyphen. Scripts without letter case put no space before a number.
_NUMBER = regex.compile(
    rf"(?P<minus>{_MINUS}(?:\\?\p{{Sc}})?)?"
    r"(?P<digits>(?:\d+ (?=\d+/\d))?(?:\d+|(?<![\p{LC}\d.])\.\d+)(?:(?:[.,:]| ?/ ?)\d+)*(?:[eE][-+]?\d{1,3}(?!\d))?)"
)
_DECIMAL = regex.compile(r"(?:\d{1,3}(?:,\d{3})+|\d{1,2}(?:,\d\d)+,\d{3}|\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?")
_BEFORE_AN_OPERAND = regex.compile(r"(?:sqrt(?:\[\d\])?|√|\^|\*\*|\}\{|/|frac|\\?(?:log|ln|sin|cos|tan)) ?[({]?-?$")
_AFTER_AN_OPERAND = regex.compile(r" ?(?:\*|\\cdot)? ?(?:\\sqrt|sqrt|√|\\pi|π|pi\b|\^)|\}\{|/(?:\\|π|√)")
_MOST_DIGITS = 1000


def in_plain_signs(text: str) -> str:
    """Write minus signs, digit groups, fractions and powers in ASCII, and take Markdown's emphasis away."""
    text = _EMPHASIS.sub(lambda found: found[1] or found[2], text.translate(_SIGNS))
    text = _DIGIT_GROUP.sub(",", text.replace("{,}", ",").replace("\\!", ""))
    text = regex.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}", text)
    return regex.sub(r"(\d?) ?([¼-¾⅐-⅞])", _vulgar_fraction, text)


def _vulgar_fraction(found: regex.Match[str]) -> str:
    above, below = unicodedata.normalize("NFKC", found[2]).split("\u2044")
    return rf"{found[1] or ' '}\frac{{{above}}}{{{below}}}"


def last_number(text: str) -> Fraction | str | None:
    """Return the value of the last number, or None if there is none.

    One that has no certain value (2,5 or 4:30), or is only part of a formula (the 2 of √2), is returned as it is
    written, and so equals only itself.
    """
    text = _UNIT_POWER.sub("", in_plain_signs(text))
    text = regex.sub(r"(?<=\d)(?=\\[dtc]?frac)", " ", text)
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    found = list(_NUMBER.finditer(text))
    if not found:
        return None
    last = found[-1]
    before, after = text[max(0, last.start() - 64) : last.start()], text[last.end() :]
    if _BEFORE_AN_OPERAND.search(before) or _AFTER_AN_OPERAND.match(after):
        word = regex.split(r"[\s=$]|\\boxed", before)[-1] + last[0] + regex.split(r"[\s$]", after)[0]
        return regex.sub(r"[{}()]|\.$", "", word)
    value = _value(last["digits"])
    if value is None:
        return last[0]
    return -value if last["minus"] else value


def decimal_value(text: str) -> Fraction | None:
    """Return the value of a text that is one decimal number, like -$1,200.50, and None for any other."""
    found = _NUMBER.fullmatch(regex.sub(r"^\\?\p{Sc}", "", in_plain_signs(text)))
    value = _decimal(found["digits"]) if found else None
    return -value if found and value and found["minus"] else value


def _value(digits: str) -> Fraction | None:
    fraction = regex.fullmatch(r"(?:(\d+) )?([^/ ]+) ?/ ?([^/ ]+)", digits)
    if fraction is None:
        return _decimal(digits)
    whole, above, below = (_decimal(part) for part in fraction.groups("0"))
    return None if whole is None or above is None or not below else whole + above / below


def _decimal(digits: str) -> Fraction | None:
    if len(digits) > _MOST_DIGITS or digits.startswith("0,") or not _DECIMAL.fullmatch(digits):
        return None
    return Fraction(Decimal(digits.replace(",", "")))
