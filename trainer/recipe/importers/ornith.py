"""Read the YAML layout of the stand-alone Ornith script (`base_model`, `lora_r`, `train_params`) as a recipe."""

from typing import Any

from trainer.console import nearest
from trainer.errors import UnfitError
from trainer.recipe.text import Key

DATA = {"train": "training/data/train.jsonl", "eval": "training/data/test.jsonl"}  # where that script read it
_RENAMED: dict[Key, Key] = {
    ("base_model",): ("model", "name"),
    ("lora_r",): ("adapter", "rank"),
    ("lora_alpha",): ("adapter", "alpha"),
    ("lora_dropout",): ("adapter", "dropout"),
    ("target_modules",): ("adapter", "targets"),
    ("eval_steps",): ("output", "eval_every"),
    ("deepspeed_config",): ("execution", "deepspeed_config"),
    ("train_params", "output_dir"): ("output", "dir"),
    ("train_params", "num_train_epochs"): ("training", "epochs"),
    ("train_params", "learning_rate"): ("training", "learning_rate"),
    ("train_params", "lr_scheduler_type"): ("training", "schedule"),
    ("train_params", "weight_decay"): ("training", "weight_decay"),
    ("train_params", "warmup_ratio"): ("training", "warmup"),
    ("train_params", "logging_steps"): ("output", "log_every"),
    ("train_params", "save_steps"): ("output", "save_every"),
    ("train_params", "save_total_limit"): ("output", "keep"),
}
_BATCH = [("train_params", "per_device_train_batch_size"), ("train_params", "gradient_accumulation_steps")]
_CHOICES: dict[Key, tuple[str, ...]] = {
    ("lora_task_type",): ("CAUSAL_LM",),
    ("eval_strategy",): ("steps", "epoch", "no"),
}


def recognizes(values: dict[str, Any]) -> bool:
    return "base_model" in values and "model" not in values


def convert(values: dict[str, Any], lines: dict[Key, int], source: str) -> tuple[dict[str, Any], dict[Key, int]]:
    """Return the same settings under recipe keys, and the line that each came from."""
    given: dict[Key, Any] = {}
    for name, value in values.items():
        if name == "train_params" and isinstance(value, dict | None):
            given |= {(name, str(key)): item for key, item in (value or {}).items()}
        else:
            given[str(name),] = value

    recipe: dict[str, Any] = {"extends": "ornith-35b-lora", "data": {}, "training": {}, "output": {}}
    for key, value in given.items():
        where, name = f"{source}:{lines.get(key, 1)}", ".".join(key)
        if key in _RENAMED:
            section, new = _RENAMED[key]
            recipe.setdefault(section, {})[new] = value
        elif key in _BATCH:
            if type(value) is not int or value < 1:
                raise UnfitError(f"{where}: {name} is {value!r}; expected a whole number from 1.")
            recipe["training"]["batch_size_per_rank"] = recipe["training"].get("batch_size_per_rank", 1) * value
        elif key in _CHOICES:
            if value not in _CHOICES[key]:
                raise UnfitError(f"{where}: {name} is {value!r}; expected {' or '.join(_CHOICES[key])}.")
        else:
            known = [".".join(other) for other in (*_RENAMED, *_BATCH, *_CHOICES)]
            guess = nearest(name, known)
            advice = f'Did you mean "{guess}"?' if guess else f"With base_model, the keys are {', '.join(known)}."
            raise UnfitError(f'{where}: unknown key "{name}". {advice}')
    if recipe["training"].get("schedule") == "constant_with_warmup":
        recipe["training"]["schedule"] = "constant"
    elif recipe["training"].get("schedule") == "constant":  # transformers' schedule of this name has no warm-up
        recipe["training"]["warmup"] = 0
    if values.get("eval_strategy") == "no":
        recipe["data"]["eval"] = None
    elif values.get("eval_strategy") == "epoch":
        recipe["output"]["eval_every"] = "epoch"
    return recipe, {_RENAMED.get(key, key): line for key, line in lines.items()}
