"""Run the regular expressions that users write, within limits, since some take years on a short text."""

import math
import time
from collections.abc import Iterable

import regex

from trainer.errors import UnfitError

MAX_SECONDS = 3
_MAX_REPEATS = 1_000_000  # counted repeats such as (a{1000}){1000} are written out when a pattern is compiled


def checked_pattern(pattern: str) -> str:
    """Return the pattern, or raise a ValueError that says what is wrong with it."""
    counts = [int(count) for count in regex.findall(r"\{(\d+)", pattern)]
    of_groups = [int(count) + 1 for count in regex.findall(r"\)\{(\d+)", pattern)]
    if max(counts, default=1) * math.prod(of_groups) > _MAX_REPEATS:
        raise ValueError(f'the counts in "{pattern}" multiply to more than {_MAX_REPEATS:,}. Use + or * instead')
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f'"{pattern}" is no regular expression ({error})') from error
    return pattern


def full_matches(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the names that the pattern matches whole. The limit is for all of them together."""
    compiled, deadline = regex.compile(pattern), time.process_time() + MAX_SECONDS
    try:
        return [name for name in names if compiled.fullmatch(name, timeout=max(deadline - time.process_time(), 0))]
    except TimeoutError as error:
        raise _too_slow(pattern) from error


def occurs_in(pattern: str, text: str) -> bool:
    try:
        return regex.search(pattern, text, timeout=MAX_SECONDS) is not None
    except TimeoutError as error:
        raise _too_slow(pattern) from error


def _too_slow(pattern: str) -> UnfitError:
    return UnfitError(
        f'The regular expression "{pattern}" takes more than the limit of {MAX_SECONDS} seconds.\n'
        r"Write it without a repeat inside a repeat: [\w.]+ in place of (\w+\.?)+, for example."
    )
