"""Parse a split's name with its slice, such as `train[:20%]` or `train[100:500]`, as `datasets` writes them."""

import re
from dataclasses import dataclass

_SLICED = re.compile(r"([^][+]+)(?:\[\s*(-?\d[\d_]*%?)?\s*:\s*(-?\d[\d_]*%?)?\s*])?")


@dataclass(frozen=True)
class SplitSlice:
    name: str
    bounds: tuple[str | None, str | None] = (None, None)

    @property
    def needs_count(self) -> bool:
        """Whether the rows must be counted before the slice's ends are known."""
        return any(bound and (bound[0] == "-" or bound[-1] == "%") for bound in self.bounds)

    def rows(self, count: int) -> tuple[int, int]:
        """Return the slice's first row and the one after its last, from 0, among `count` rows."""
        return slice(*(_row_of(bound, count) for bound in self.bounds)).indices(count)[:2]


def _row_of(bound: str | None, count: int) -> int | None:
    if bound is None:
        return None
    return round(int(bound[:-1]) * count / 100) if bound.endswith("%") else int(bound)


def parse_split(written: str) -> SplitSlice:
    found = _SLICED.fullmatch(written)
    if found is None:
        raise ValueError("expected one split, like train, train[:20%] or train[100:500]; list several as sources")
    if any(bound and bound[-1] == "%" and abs(int(bound[:-1])) > 100 for bound in found.groups()[1:]):
        raise ValueError("expected percentages up to 100")
    return SplitSlice(found[1], (found[2], found[3]))


def checked_split(written: str) -> str:
    parse_split(written)
    return written
