"""The command that says what this machine has, and what stands in the way of training on it."""

import importlib
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from trainer import errors
from trainer.cli.common import json_option
from trainer.console import printable, result_stream, show, size

Finding = tuple[str, str, str]  # ok, note or problem; the subject; the detail


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check the packages, GPUs, disk and Hub access."""
    findings = [*_packages(), *_hardware(), *_storage()]
    ok = all(status != "problem" for status, _, _ in findings)
    if as_json:
        checks = [dict(zip(("status", "name", "detail"), finding, strict=True)) for finding in findings]
        show(json.dumps({"ok": ok, "checks": checks}))
    else:
        for status, name, detail in findings:
            colour = {"ok": "green", "note": "yellow", "problem": "red"}[status]
            label = click.style(f"{status:<8}", fg=colour) if result_stream().isatty() else f"{status:<8}"
            show(label + printable(f"{name:<16}{detail}"), raw=True)
    sys.exit(errors.FINISHED if ok else errors.UNFIT)


def _packages() -> Iterator[Finding]:
    from importlib.metadata import requires

    from trainer.model.patches import import_bitsandbytes_offline
    from trainer.run.manifest import installed

    yield "ok", "python", sys.version.split()[0]
    pins = [re.fullmatch(r"([\w-]+)==([\w.]+)", line) for line in requires("recipe-trainer") or []]
    for name, tested in (pin.groups() for pin in pins if pin):
        try:
            if name == "bitsandbytes":
                import_bitsandbytes_offline()
            else:
                importlib.import_module(name)
        except Exception as error:  # a broken native library raises anything
            yield "problem", name, f"cannot be imported ({error}); run `make setup`"
            continue
        found = installed(name) or "unknown"
        if found.partition("+")[0] == tested:
            yield "ok", name, found
        else:
            yield "note", name, f"{found}, where {tested} is tested"
    for name in ("flash-attn-4", "flash-attn", "wandb", "trackio"):
        if version := installed(name):
            yield "ok", name, version


def _hardware() -> Iterator[Finding]:
    from trainer.plan.machine import this_machine

    machine = this_machine()
    if not machine.gpus:
        yield "note", "hardware", f"{machine.describe()}: enough for quickstart and for any recipe with --smoke"
        return
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_available():
        yield (
            "problem",
            "hardware",
            f"{machine.describe()}, but torch cannot use them: it needs its CUDA build and driver 580",
        )
    else:
        yield "ok", "hardware", f"{machine.describe()}, CUDA {torch.version.cuda}"


def _storage() -> Iterator[Finding]:
    from huggingface_hub import constants, get_token

    from trainer.storage.files import cache_folder, free_bytes

    folders = {"runs": Path.cwd(), "prepared data": cache_folder(), "model cache": Path(constants.HF_HUB_CACHE)}
    for name, folder in folders.items():
        nearest = next(path for path in [folder, *folder.parents] if os.path.exists(path))  # noqa: PTH110
        if nearest.is_dir() and os.access(nearest, os.W_OK):
            yield "ok", name, f"{folder}: {size(free_bytes(folder))} free"
        else:
            yield "problem", name, f"{folder}: not writable"
    if get_token():
        yield "ok", "Hub token", "set"
    else:
        yield "note", "Hub token", "none; private and gated sources need HF_TOKEN"
