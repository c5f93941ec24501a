"""Choose the data files among those of a folder or a repository, and say which were taken and which were not."""

import re
from pathlib import PurePosixPath

from fsspec.utils import glob_translate

from trainer.data.read.readers import FORMATS, format_of, uncompressed
from trainer.errors import UnfitError
from trainer.recipe.schema import Source
from trainer.storage.text import COMPRESSIONS

ENDINGS = f"{', '.join(FORMATS)} (text also with {', '.join(COMPRESSIONS)})"
_ABOUT_DATA = r"(meta|metadata|stats|statistics|manifest|config|schema|index|info|infos)\.json"
_BESIDE_LOGS = re.compile(r"(^|/)(tool-results/.+|agent-[\w-]+\.meta\.json|sessions-index\.json|base_state\.json)$")
_SPLIT_WORDS = {  # as in `datasets`
    "train": {"train", "training"},
    "test": {"test", "testing", "eval", "evaluation"},
    "validation": {"validation", "valid", "val", "dev"},
}


def select(names: list[str], source: Source, key: str) -> tuple[list[str], str]:
    """Return the files to read and a note on them. `names` are all the files of `source`, relative to it."""
    taken = data_among(names) if source.files is None else _matching(names, source, key)
    if not taken:
        raise UnfitError(f"{key}: {source.path} holds no file ending in {ENDINGS}.")
    return taken, account(names, taken, source)


def data_among(names: list[str]) -> list[str]:
    """Leave out what is not data: other formats, descriptions of the data, and packed copies of its files."""
    data = [name for name in names if format_of(name) and PurePosixPath(name).stem.upper() not in ("README", "LICENSE")]
    data = without_descriptions(_without_agents_files(data)) or data
    data = [name for name in data if format_of(name) not in ("text", "sheet")] or data
    present = set(data)
    return [name for name in data if uncompressed(name) == name or uncompressed(name) not in present]


def _without_agents_files(names: list[str]) -> list[str]:
    """Leave out the files that coding agents keep beside their logs."""
    has_trajectories = any(name.endswith((".traj", ".traj.json")) for name in names)
    patches = {name for name in names if has_trajectories and PurePosixPath(name).name == "preds.json"}
    return [name for name in names if name not in patches and not _BESIDE_LOGS.search(name)]


def without_descriptions(names: list[str]) -> list[str]:
    """Leave out `metadata.json` and its like. `train_stats.json` is one too, unless other data is in .json files."""
    like = {name for name in names if re.search(rf"(^|[/_.-]){_ABOUT_DATA}$", name, re.IGNORECASE)}
    if any(name.lower().endswith(".json") for name in set(names) - like):
        like = {name for name in like if re.search(rf"(^|/)(dataset_)?{_ABOUT_DATA}$", name, re.IGNORECASE)}
    return [name for name in names if name not in like]


def _matching(names: list[str], source: Source, key: str) -> list[str]:
    pattern = str(source.files).removeprefix("./").rstrip("/")
    try:
        glob = re.compile(glob_translate(pattern))
    except ValueError as error:
        raise UnfitError(f'{key}: files is "{source.files}"; write ** between slashes, like **/*.jsonl.') from error
    matches = [name for name in names if glob.match(name) or name == pattern or name.startswith(f"{pattern}/")]
    if not (taken := data_among(matches)):
        deeper = data_among([name for name in names if glob.match(PurePosixPath(name).name)])
        advice = f"Write **/{pattern} to look in its folders." if deeper else "Correct data.files, or remove it."
        raise UnfitError(
            f'{key}: no data file of {source.path} matches "{source.files}". It holds {some(names)}.\n{advice}'
        )
    return taken


def account(names: list[str], taken: list[str], source: Source) -> str:
    """Say which of a source's files are read and which are not."""
    others = sorted(set(names) - set(taken), key=lambda name: (not format_of(name), name))
    note = f"read in {source.path}: {some(taken)}"
    return f"{note}; not read: {some(others)}" if others else note


def held_out_split(name: str) -> str | None:
    """Return "test" or "validation" where a word of a file's name, or a folder's first, says so, and none "train"."""
    *folders, file = name.lower().split("/")
    words = {*re.findall(r"[^\W\d_]+", file), *(re.split(r"[\W\d_]", folder)[0] for folder in folders)}
    split = next((split for split, own in _SPLIT_WORDS.items() if own & words), None)
    return None if split == "train" else split


def named_for(split: str, names: list[str]) -> list[str]:
    """Return the data files whose names mark them as that held-out split, such as valid.jsonl."""
    return [name for name in data_among(names) if held_out_split(name) == split]


def some(names: list[str], count: int = 5) -> str:
    """List the first few names, and count the others."""
    listed = ", ".join(names[:count])
    return f"{listed} and {len(names) - count:,} more" if len(names) > count else listed
