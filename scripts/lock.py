"""Write the lock files under requirements/ (`make lock`). Arguments go to `uv pip compile`, e.g. `--upgrade`.

With `--check` alone, write nothing, and fail unless the files pin what pyproject.toml needs, with hashes.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LOCKS = ROOT / "requirements"
HEADER = "# Written by `make lock`. Do not edit.\n"
CONSTRAINTS = "constraints.txt"
TORCH_AND_CUDA = re.compile(r"(torch|triton|nvidia-[\w-]+|cuda-[\w-]+)==")
BUILD_TOOLS = re.compile(
    r"(editables|hatchling|packaging|pathspec|pluggy|setuptools|tomlkit|trove-classifiers|wheel)=="
)
EXTRAS = ("dev", "flash-attn", "linear-attention", "tasks", "trackers")
PROJECT = ("pyproject.toml", "requirements/build.in")
COMPILE = [sys.executable, "-m", "uv", "pip", "compile", "--universal", "--python-version=3.11", "--generate-hashes"]
COMPILE += ["--no-header", "--no-annotate", "--quiet", "--system-certs"]

Lock = dict[str, str]  # each pinned requirement, and its whole entry with the hashes


def parse(text: str) -> Lock:
    entries = re.split(r"\n(?=\w)", text.removeprefix(HEADER).strip())
    return {entry.splitlines()[0].removesuffix(" \\"): entry for entry in entries if entry}


def read(name: str) -> Lock:
    return parse((LOCKS / name).read_text()) if (LOCKS / name).exists() else {}


def resolve(*arguments: str, pins: Lock) -> Lock:
    """Resolve the requirements with uv, keeping the versions in `pins` where they still fit."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "lock.txt"
        output.write_text("\n".join(pins))
        subprocess.run([*COMPILE, *arguments, f"--output-file={output}"], cwd=ROOT, check=True)
        return parse(output.read_text())


def locks(options: list[str]) -> dict[str, Lock]:
    pins = resolve(*PROJECT, *(f"--extra={extra}" for extra in EXTRAS), *options, pins=read(CONSTRAINTS))
    base = resolve(*PROJECT, pins=pins)
    files = {
        CONSTRAINTS: {pin: pin for pin in pins},
        "build.txt": {pin: entry for pin, entry in base.items() if BUILD_TOOLS.match(pin)},
        "torch.txt": {pin: entry for pin, entry in base.items() if TORCH_AND_CUDA.match(pin)},
        "base.txt": {pin: entry for pin, entry in base.items() if not TORCH_AND_CUDA.match(pin)},
        "flash-attn-2.txt": resolve("--no-deps", "requirements/flash-attn-2.in", pins={}),  # clashes with flash-attn-4
    }
    for extra in EXTRAS:
        whole = resolve(*PROJECT, f"--extra={extra}", pins=pins)
        # A pin includes its marker, so an extra keeps a package that the base needs only on other platforms.
        files[f"{extra}.txt"] = {pin: entry for pin, entry in whole.items() if pin not in base}
    return files


def lock_errors(name: str, resolved: Lock) -> list[str]:
    """List how a lock file differs from today's resolution.

    A release may gain files later, so the hashes written must be among today's, and need not be all of them.
    """
    found = read(name)
    lines = [f"lacks {pin}" for pin in resolved if pin not in found]
    for pin, entry in found.items():
        hashes = set(re.findall(r"sha256:\w+", entry))
        if pin not in resolved:
            lines.append(f"has {pin}, which nothing needs")
        elif name != CONSTRAINTS and not (hashes and hashes <= set(re.findall(r"sha256:\w+", resolved[pin]))):
            lines.append(f"has no hash, or an unknown one, for {pin}")
    return [f"requirements/{name} {line}" for line in lines]


def main() -> None:
    if sys.argv[1:] == ["--check"]:
        found = [error for name, lock in locks([]).items() for error in lock_errors(name, lock)]
        sys.exit("\n".join([*found, "Run `make lock`."]) if found else 0)
    for name, lock in locks(sys.argv[1:]).items():
        (LOCKS / name).write_text(HEADER + "\n".join(lock.values()) + "\n")


if __name__ == "__main__":
    main()
