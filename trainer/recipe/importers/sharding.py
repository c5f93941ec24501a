"""Translate DeepSpeed and FSDP settings into a strategy, which decides the speed and not the result."""

import re
from pathlib import Path
from typing import Any

from trainer.recipe import text
from trainer.recipe.importers.translation import Keys, is_off


def strategy(keys: Keys) -> None:
    """Set `execution.strategy`. The optimizer must have been set."""
    fsdp = [key for key in ("fsdp", "fsdp_config") if not is_off(keys.get(key, Any))]
    if zero := keys.get("deepspeed", str | dict):
        chosen = _zero_strategy(keys, zero)
        if chosen.startswith("zero") and keys.ours("training.optimizer") != "adamw":
            keys.differs("deepspeed", "ZeRO cannot shard this optimizer's state, so the strategy is chosen to fit")
        else:
            keys.set("execution.strategy", chosen, "deepspeed")
    elif fsdp:
        settings = str([keys.given[key] for key in fsdp]).lower()
        keys.set("execution.strategy", "ddp" if "no_shard" in settings else "fsdp", fsdp[0])
        if re.search(r"offload_params': true|[' ]offload[' ]", settings):
            keys.differs(fsdp[-1], "FSDP keeps its shards on the GPU here; execution.strategy=zero3_offload does not")
        keys.has_no_effect("fsdp_config", "how FSDP wraps and saves")


def _zero_strategy(keys: Keys, zero: str | dict[str, Any]) -> str:
    if isinstance(zero, str) and not Path(zero).expanduser().is_file():
        return _by_file_name(keys, zero)
    values = zero if isinstance(zero, dict) else text.parse(text.read(Path(zero).expanduser()), zero)
    settings = values.get("zero_optimization", {}) if isinstance(values, dict) else None
    if not isinstance(settings, dict) or settings.get("stage", 0) not in (0, 1, 2, 3, "auto"):
        keys.refuse("deepspeed", "expected DeepSpeed's settings, with a zero_optimization.stage from 0 to 3")
        return "auto"
    for name in ("optimizer", "scheduler"):
        if values.get(name):
            keys.differs("deepspeed", f"its {name} is not used; the config's own keys decide that")
    if values.get("gradient_clipping", "auto") != "auto":
        keys.set("training.max_grad_norm", values["gradient_clipping"], "deepspeed")
    places = [settings.get(key) for key in ("offload_optimizer", "offload_param")]
    offloads = any(isinstance(place, dict) and place.get("device", "none") != "none" for place in places)
    return _named(keys, settings.get("stage", 0), offloads)


def _by_file_name(keys: Keys, path: str) -> str:
    """The files that come with either trainer, like zero3_bf16.json and ds_z2_config.json, say their stage."""
    stage = re.search(r"(?<![a-z])(?:zero|z|stage)[-_]?([0-3])(?!\d)", Path(path).name.lower())
    chosen = _named(keys, int(stage[1]), "offload" in Path(path).name) if stage else "auto"
    how = f"{chosen}, by its name" if stage else chosen
    keys.differs("deepspeed", f"{path} is not here, so the strategy is {how}")
    return chosen


def _named(keys: Keys, stage: int | str, offloads: bool) -> str:
    if offloads and stage in (1, 2):
        keys.differs("deepspeed", "the optimizer's state stays on the GPU; execution.strategy=zero3_offload moves it")
    return {0: "ddp", "auto": "auto", 3: "zero3_offload" if offloads else "zero3"}.get(stage, f"zero{stage}")
