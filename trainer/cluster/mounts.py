"""Find what a container has to mount in order to see a recipe's path."""

import re
from itertools import takewhile
from pathlib import PurePosixPath


def before_wildcards(path: str) -> str:
    """Return the path itself, or for a glob the folder in which its matches lie."""
    parts = takewhile(lambda part: not re.search(r"[*?[]", part), PurePosixPath(path).parts)
    return str(PurePosixPath(*parts))
