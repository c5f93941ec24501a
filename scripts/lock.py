"""Write the lock files under requirements/ (`make lock`). Arguments go to `uv pip compile`, e.g. `--upgrade`."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LOCKS = ROOT / "requirements"
HEADER = "# Written by `make lock`. Do not edit.\n"
TORCH_AND_CUDA = re.compile(r"(torch|triton|nvidia-[\w-]+|cuda-[\w-]+)==")


def resolve(*extras: str, pins: Path) -> dict[str, str]:
    """Each pinned requirement, with its hashes. Versions in `pins` are kept where they still fit."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "lock.txt"
        output.write_text(pins.read_text() if pins.exists() else "")
        command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "requirements/build.in"]
        command += ["--universal", "--python-version=3.11", "--generate-hashes", "--no-header", "--no-annotate"]
        command += [f"--extra={extra}" for extra in extras] + ["--quiet", "--system-certs", f"--output-file={output}"]
        subprocess.run(command + (sys.argv[1:] if len(extras) > 1 else []), cwd=ROOT, check=True)
        entries = re.split(r"\n(?=\w)", output.read_text().strip())
    return {entry.splitlines()[0].removesuffix(" \\"): entry for entry in entries}


def write(name: str, entries: list[str]) -> None:
    (LOCKS / name).write_text(HEADER + "\n".join(entries) + "\n")


def main() -> None:
    constraints = LOCKS / "constraints.txt"
    write(constraints.name, list(resolve("dev", "flash-attn", "trackers", pins=constraints)))
    base = resolve(pins=constraints)
    write("torch.txt", [entry for pin, entry in base.items() if TORCH_AND_CUDA.match(pin)])
    write("base.txt", [entry for pin, entry in base.items() if not TORCH_AND_CUDA.match(pin)])
    in_base = {pin.split("==")[0] for pin in base}
    for extra in ("dev", "flash-attn", "trackers"):
        entries = resolve(extra, pins=constraints)
        write(f"{extra}.txt", [entry for pin, entry in entries.items() if pin.split("==")[0] not in in_base])
    tools = re.compile(r"(editables|hatchling|packaging|pathspec|pluggy|setuptools|tomlkit|trove-classifiers|wheel)==")
    write("build.txt", [entry for pin, entry in base.items() if tools.match(pin)])


if __name__ == "__main__":
    main()
