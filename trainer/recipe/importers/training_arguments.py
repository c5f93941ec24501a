"""Translate what both trainers hand to transformers' TrainingArguments: optimizer, schedule, precision and saving."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from trainer.recipe.fields import Count, NonNegative, Positive, Share, ShareOrSteps, no_boolean
from trainer.recipe.importers.translation import Keys, Table, is_off

Whole = Annotated[int, BeforeValidator(no_boolean)]

_OPTIMIZERS = {
    "adamw": "adamw_torch adamw_torch_fused adamw_torch_xla adamw_torch_npu_fused adamw_apex_fused adamw_hf "
    "paged_adamw_32bit optimi_adamw",
    "adamw_8bit": "adamw_8bit adamw_bnb_8bit paged_adamw_8bit adamw_torch_8bit adamw_torch_4bit ao_adamw_8bit "
    "ao_adamw_4bit ao_adamw_fp8",
    "muon": "muon",
}
_WITHOUT_ARGUMENTS = (  # transformers hands `optim_args` to none of these
    *("adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"),
)
MUON = "Muon is torch's, on the hidden matrices, with its update scaled to AdamW's size; the other weights get AdamW"
_SCHEDULES = {
    **{name: name for name in ("cosine", "linear", "constant")},
    **{"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine", "warmup_stable_decay": "wsd"},
}
_SCHEDULE_ARGUMENTS = Table(
    "min_lr min_lr_rate min_lr_ratio num_decay_steps decay_type",
    refused={
        "num_cycles": "the rate falls once here. Remove it",
        "warmup_type": "the warm-up is linear here. Remove it",
        "num_stable_steps": "the rate stays level until the last num_decay_steps. Remove it, and set max_steps",
    },
    harmless={"num_cycles": 0.5, "warmup_type": "linear"},
)


def model(keys: Keys, key: str) -> str | None:
    """Set the model's name, and return it. A name can only hint at its weights, which `check` goes by."""
    name: str | None = keys.copy(key, "model.name")
    if not keys.given.get(key):
        keys.refuse(key, "it is missing. Name a Hub id or a folder")
    if hint := re.search(r"(?i)(?<![a-z])(gptq|awq|aqlm|nvfp4|nf4|bnb|prequantized)(?![a-z])", name or ""):
        keys.differs(key, f"weights that are stored quantized ({hint[1]}) are refused; then name the original model")
    keys.copy("trust_remote_code", "model.trust_remote_code", bool)
    keys.copy("model_revision", "model.revision")
    return name


def optimizer(keys: Keys, key: str) -> None:
    """Translate the optimizer that `key` names, with Adam's settings, clipping and the seed."""
    choices = {name: ours for ours, names in _OPTIMIZERS.items() for name in names.split()}
    advice = "The optimizers here are adamw_torch and adamw_8bit, and training.optimizer=muon"
    ours, theirs = keys.choice(key, choices, "adamw_torch_fused", advice), keys.get(key, str, "")
    keys.set("training.optimizer", ours, key)
    if ours == "muon":
        keys.differs(key, MUON)
    elif ours == "adamw_8bit" and theirs.startswith(("adamw_torch", "ao_")):
        keys.differs(key, f"bitsandbytes' 8-bit AdamW takes the place of torchao's {theirs}")
    if arguments := keys.get("optim_args", str | dict):
        names = set(arguments if isinstance(arguments, dict) else re.findall(r"(\w+)\s*=", arguments))
        if (theirs or "adamw_torch") in _WITHOUT_ARGUMENTS:
            keys.has_no_effect("optim_args", f"not read by {keys.result.trainer} either, for this optimizer")
        elif names == {"bf16_stochastic_round"}:
            keys.has_no_effect("optim_args", "precision, since trained weights are always fp32")
        else:
            keys.refuse(
                "optim_args", "it is not supported. The optimizer takes adam_beta1, adam_beta2 and adam_epsilon"
            )
    keys.set("training.betas", [keys.get("adam_beta1", Share, 0.9), keys.get("adam_beta2", Share, 0.999)], "adam_beta2")
    keys.copy("adam_epsilon", "training.epsilon", Positive)
    keys.copy("weight_decay", "training.weight_decay", NonNegative)
    keys.copy("max_grad_norm", "training.max_grad_norm", NonNegative)
    keys.copy("seed", "training.seed", Whole)
    keys.copy("full_determinism", "execution.deterministic", bool)
    if (steps := keys.get("max_steps", Whole, 0)) > 0:
        keys.set("training.max_steps", steps, "max_steps")


def schedule(keys: Keys, key: str, default: str, warmup: float) -> None:
    """Translate the schedule that `key` names. The learning rate must have been set."""
    ours, theirs = keys.choice(key, _SCHEDULES, default), keys.get(key, str, default)
    keys.set("training.schedule", ours, key)
    keys.set("training.warmup", 0 if theirs == "constant" else warmup, "warmup_steps")
    if theirs == "constant" and warmup and keys.given.keys() & {"warmup_steps", "warmup_ratio"}:
        keys.differs(key, "constant has no warm-up, there as here; constant_with_warmup has one")
    arguments, rate = keys.within("lr_scheduler_kwargs", _SCHEDULE_ARGUMENTS), keys.ours("training.learning_rate") or 0
    if theirs == "cosine_with_min_lr":
        floor = arguments.get("min_lr", NonNegative, rate * arguments.get("min_lr_rate", NonNegative, 0))
        keys.set("training.min_learning_rate", floor, "lr_scheduler_kwargs")
    elif theirs == "warmup_stable_decay":
        if arguments.copy("num_decay_steps", "training.decay", Count) is None:
            keys.refuse(key, "warmup_stable_decay needs lr_scheduler_kwargs: {num_decay_steps: N}")
        arguments.copy("decay_type", "training.decay_shape")
        floor = rate * arguments.get("min_lr_ratio", NonNegative, 0)
        keys.set("training.min_learning_rate", floor, "lr_scheduler_kwargs")
    arguments.finish()


def precision(keys: Keys, bf16: bool, fp16: bool, fp32: bool) -> None:
    if fp16 and not bf16:
        keys.differs("fp16", "there is no fp16 here, so a GPU computes in bf16")
    elif bf16 or fp32:
        keys.set("model.dtype", "bf16" if bf16 else "fp32", "bf16")
    if keys.flag("fp8"):
        keys.differs("fp8", "there is no fp8 here, so a GPU computes in bf16")


def batch(keys: Keys, key: str, per_rank: int, packed_length: int | None) -> None:
    """Set the batch from a rank's sequences in a step. A packed sequence stands for its length in tokens."""
    if packed_length is None:
        keys.set("training.batch_size_per_rank", per_rank, key)
    else:
        keys.set("training.batch_tokens_per_rank", per_rank * packed_length, key)


def accelerator(keys: Keys) -> None:
    """Say where Accelerate's settings would change the size of a step."""
    key = "accelerator_config"
    settings = keys.get(key, Any) or {}
    if not isinstance(settings, dict):
        keys.differs(key, "the file is not read, so its split_batches and num_steps do not change the batch")
        return
    accumulation = settings.get("gradient_accumulation_kwargs")
    accumulates = isinstance(accumulation, dict) and accumulation.get("num_steps", 1) != 1
    if accumulates:
        keys.differs(key, "num_steps does not multiply the batch; give it as gradient_accumulation_steps")
    if settings.get("split_batches"):
        keys.differs(key, "each rank has a batch of its own; split_batches does not divide one")
    elif not accumulates:
        keys.has_no_effect(key, "ranks and sharding (see --nproc)")


def held_out_share(keys: Keys, key: str) -> None:
    """Translate a share of the training rows, or a number of them, that is held out."""
    if size := keys.get(key, ShareOrSteps, 0):
        keys.set("data.eval_fraction" if size < 1 else "data.eval_rows", size, key)


def has_held_out_data(keys: Keys) -> bool:
    return any(keys.ours(f"data.{key}") for key in ("eval", "eval_fraction", "eval_rows"))


def interval(keys: Keys, strategy_key: str, default: str, steps: float | None) -> Any:
    """Return the value of `output.save_every` or `eval_every` for a strategy such as "steps", "epoch" or "no"."""
    if strategy_key in keys.given and keys.given[strategy_key] is False:  # how YAML 1.1 writes "no" back
        keys.given[strategy_key] = "no"
    return keys.choice(strategy_key, {"no": None, "steps": steps or None, "epoch": "epoch", "best": None}, default)


def best_checkpoint(keys: Keys, patience_key: str, patience_keeps_best: bool = False) -> None:
    """Translate early stopping and the choice of the best checkpoint. The held-out data must have been set."""
    if not has_held_out_data(keys):
        return
    patience = keys.get(patience_key, Whole, 0)
    if patience:
        keys.set("evaluation.patience", patience, patience_key)
    is_asked = keys.flag("load_best_model_at_end") or keys.get("save_strategy") == "best"
    if is_asked or (patience and patience_keeps_best):
        keys.set("evaluation.best", "eval_loss", "load_best_model_at_end")
    if patience or keys.ours("evaluation.best"):
        advice = "Use eval_loss, or set evaluation.metrics and evaluation.best"
        keys.choice("metric_for_best_model", {"loss": None, "eval_loss": None}, "loss", advice)
        keys.copy("greater_is_better", "evaluation.higher_is_better", bool)


def resuming(keys: Keys) -> None:
    checkpoint = keys.get("resume_from_checkpoint", Any)
    if isinstance(checkpoint, str) and not is_off(checkpoint) and checkpoint.lower() not in ("true", "yes"):
        keys.refuse(
            "resume_from_checkpoint",
            f"the optimizer's state in a checkpoint of {keys.result.trainer} cannot be read. Remove the key, and start "
            f"from its weights with adapter.start_from={checkpoint}, or as the model if they are full weights",
        )
    keys.has_no_effect("resume_from_checkpoint", "saving, since the same command always resumes")


def no_dropout_in_preferences(keys: Keys) -> None:
    """Both trainers turn dropout off for objectives that compare log-probabilities, whatever the config says."""
    if keys.ours("adapter.dropout"):
        keys.set("adapter.dropout", 0.0, "lora_dropout")
        keys.has_no_effect("lora_dropout", f"turned off by {keys.result.trainer} too, for this objective")
