"""Turn the merged model into GGUF with llama.cpp's own converter, and put an Ollama Modelfile beside it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from trainer.console import say
from trainer.errors import TrainerError, UnfitError
from trainer.inference.result import Result
from trainer.storage import files, outputs

CONVERTER = "convert_hf_to_gguf.py"
_HOW_TO_GET = (
    "Get it with: git clone --depth 1 https://github.com/ggml-org/llama.cpp\n"
    "Then add --llama-cpp llama.cpp, or set LLAMA_CPP to that folder. Nothing in it has to be built."
)


def find_converter(given: Path | None) -> list[str]:
    """Return the converter's command. A checkout with a .venv runs in that, since it pins other library versions."""
    if given is None:
        on_path = shutil.which(CONVERTER)
        if on_path is None:
            raise UnfitError(f"--format gguf needs llama.cpp's {CONVERTER}, and it is not on the PATH.\n{_HOW_TO_GET}")
        given = Path(on_path)
    script = given.expanduser().absolute()
    script = script / CONVERTER if script.is_dir() else script
    if not script.is_file() or script.suffix != ".py":
        raise UnfitError(f"--llama-cpp: {given} is neither {CONVERTER} nor a folder that holds it.\n{_HOW_TO_GET}")
    own_python = script.parent / ".venv" / "bin" / "python"
    return [str(own_python) if own_python.is_file() else sys.executable, str(script)]


def write_gguf(
    result: Result, converter: list[str], output: Path, gguf_type: str, dtype: str, check: bool = False
) -> tuple[Path, Path]:
    """Write the GGUF file and the Modelfile, and return both. `output` is the former, or a new folder for both."""
    from trainer.export.merge import new_folder, writing
    from trainer.export.modelfile import modelfile

    name = re.sub(r"[^\w.-]+", "-", result.recipe.name) + ".gguf"
    if output.suffix != ".gguf":
        with new_folder(output) as folder:
            (folder / "Modelfile").write_text(modelfile(result, name), encoding="utf-8")
            _convert(result, converter, folder / name, gguf_type, dtype, check)
        return output / name, output / "Modelfile"

    with writing(output), outputs.exclusive(output, "--output"):
        own_modelfile = output.with_suffix(".Modelfile")
        for path in (output, own_modelfile):
            if os.path.lexists(path):
                raise UnfitError(f"--output: {path} exists already. Remove it, or name another.")
        text = modelfile(result, output.name)
        _convert(result, converter, output, gguf_type, dtype, check)
        plain_modelfile = output.with_name("Modelfile")  # which another export may have taken meanwhile
        beside = own_modelfile if os.path.lexists(plain_modelfile) else plain_modelfile
        outputs.create(beside, text, "--output")
    return output, beside


def _convert(result: Result, converter: list[str], output: Path, gguf_type: str, dtype: str, check: bool) -> None:
    from trainer.export.merge import write_merged

    # Beside the output, since /tmp is seldom large enough for a model.
    with tempfile.TemporaryDirectory(files.PARTIAL, ".gguf-", output.parent) as scratch:
        merged, converted = Path(scratch) / "merged", Path(scratch) / "model.gguf"
        merged.mkdir()
        write_merged(result, merged, dtype, copies=2, check=check)
        say(f"Converting with {converter[-1]}")
        options = ["--outfile", str(converted), "--outtype", gguf_type, "--model-name", result.recipe.name]
        ended = subprocess.run(
            [*converter, str(merged), *options],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            text=True,
            errors="replace",
        )
        if ended.returncode != 0:
            raise _failure(converter[0], ended.returncode, ended.stdout)
        if not _is_gguf(converted):
            raise TrainerError(f"{converter[-1]} ended without writing a GGUF file.\n{_HOW_TO_GET}")
        files.sync(converted)
        converted.rename(output)


def _is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _failure(python: str, code: int, log: str) -> TrainerError:
    lines = [line for line in log.splitlines() if line.strip()]
    missing = re.search(r"No module named '(\w+)", lines[-1] if lines else "")
    if missing:
        return UnfitError(
            f"llama.cpp's converter needs the package {missing[1]}.\n"
            f"Install it with: {shlex.quote(python)} -m pip install {missing[1]}"
        )
    last_lines = "".join(f"  {line[:300]}\n" for line in lines[-8:])
    return TrainerError(
        f"llama.cpp's converter failed with code {code}:\n{last_lines}"
        "A newer llama.cpp may know this model. To run it yourself, start from --format merged."
    )
