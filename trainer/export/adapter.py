"""Export an adapter as PEFT and vLLM load it, and write what goes with every export: the card and the licence."""

import re
import shutil
from pathlib import Path

from trainer.console import warn
from trainer.errors import TrainerError, UnfitError
from trainer.inference.result import Result
from trainer.model.loading import load
from trainer.report.card import model_card, with_evaluation
from trainer.run.evaluation import read_evaluation
from trainer.run.metrics import read_metrics

_LICENCE = re.compile(r"(licen[cs]e|notice|copying|use_policy)[^/]*", re.IGNORECASE)
_VLLM_DEFAULT_RANK = 16
_VLLM_RANKS = (32, 64, 128, 256, 320, 512)


def write_adapter(result: Result, folder: Path) -> None:
    if not result.has_adapter:
        raise UnfitError(f"{result.run} is a full fine-tune, and has no adapter. Use --format merged.")
    names = result.adapter_tensors().keys()
    shutil.copytree(result.final, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    write_papers(result, folder, merged=False)
    if faults := vllm_faults(result, list(names)):
        warn(f"vLLM {'; and '.join(faults)}. To serve this run there, use --format merged.")
    elif (rank := result.recipe.adapter.rank) > _VLLM_DEFAULT_RANK:
        warn(f"vLLM refuses rank {rank} unless it has --max-lora-rank {min(r for r in _VLLM_RANKS if r >= rank)}.")


def vllm_faults(result: Result, names: list[str]) -> list[str]:
    """List what vLLM would do with each part of the adapter that it cannot serve, given its tensors' names."""
    adapter = result.recipe.adapter
    whole = any(".lora_" not in name and "trainable_tokens" not in name for name in names)
    findings = [
        (adapter.type == "dora", "refuses DoRA"),
        (whole, "refuses modules that are trained whole"),
        (result.base.added_tokens, "has no place for the rows of model.add_tokens"),
        (any(".kv_b_proj." in name for name in names), "ignores LoRA on kv_b_proj without a word"),
        (adapter.rank > max(_VLLM_RANKS), f"refuses ranks above {max(_VLLM_RANKS)}"),
    ]
    return [text for found, text in findings if found]


def card_of(result: Result, merged: bool) -> str:
    manifest, auto_class = (
        result.manifest.model_copy(update={"steps": result.step}),
        load.auto_class(result.base.config()),
    )
    card = model_card(manifest, read_metrics(result.run), auto_class.__name__, merged)
    return with_evaluation(card, None if result.is_checkpoint else read_evaluation(result.run, result.manifest))


def write_papers(result: Result, folder: Path, merged: bool) -> None:
    """Write the model card, and copy the base's licence files, which training had no need to fetch."""
    (folder / "README.md").write_text(card_of(result, merged), encoding="utf-8")
    base = result.base
    if missing := [
        name for name in base.listing or [] if _LICENCE.fullmatch(name) and not (base.folder / name).exists()
    ]:
        try:
            base.fetch(missing)
        except TrainerError as error:
            warn(
                f"the base's {' and '.join(missing)} cannot be fetched. Add that before you share the export.\n{error}"
            )
    elif base.commit is not None and base.listing is None:
        warn(f"the Hub does not answer, so only licence files of {base.name} that are on this disk are copied.")
    for path in base.folder.iterdir():
        if _LICENCE.fullmatch(path.name) and path.is_file():
            shutil.copyfile(path, folder / path.name)
