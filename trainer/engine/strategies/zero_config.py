"""A ZeRO file says how to shard. Batch size, clipping, precision and the optimizer come from the recipe alone."""

import json
from pathlib import Path
from typing import Any

from trainer.console import say
from trainer.errors import UnfitError
from trainer.recipe import text
from trainer.recipe.schema import Execution
from trainer.storage.files import shipped

_FROM_RECIPE = {
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
    *("managed_gradient_accumulation", "prescale_gradients", "gradient_predivide_factor", "optimizer", "scheduler"),
    *("fp16", "bf16", "bfloat16", "amp", "torch_autocast", "data_types", "communication_data_type"),
}
_SHIPPED_FOR = 139 * 2**30  # an H200; on a smaller GPU the shipped files' buffers shrink in proportion
_HELD_ON_THE_GPU = ("bucket_size", "max_live_parameters", "max_reuse_distance")
_CHANGE_THE_RESULT = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
    "zenflow",
)


def _without_auto(values: dict[str, Any]) -> dict[str, Any]:
    """Files written for transformers' Trainer say "auto" where DeepSpeed's own default will do."""
    return {key: _without_auto(v) if isinstance(v, dict) else v for key, v in values.items() if v != "auto"}


def users_config(execution: Execution) -> tuple[str, dict[str, Any] | None]:
    """Return the strategy that is asked for, and what counts of the user's own ZeRO file, if there is one."""
    given = execution.deepspeed_config
    if given is None:
        return execution.strategy, None
    where = "execution.deepspeed_config"
    values: Any = given
    if isinstance(given, str):
        where = given
        try:
            values = json.loads(text.read(Path(given).expanduser()))
        except json.JSONDecodeError as error:
            raise UnfitError(f"{given}:{error.lineno}: this is not valid JSON ({error.msg}).") from error
    zero = values.get("zero_optimization") if isinstance(values, dict) else None
    if not isinstance(zero, dict) or zero.get("stage") not in (1, 2, 3):
        raise UnfitError(
            f"{where}: zero_optimization.stage must be 1, 2 or 3. For no sharding, use execution.strategy=ddp."
        )
    if lossy := [key for key in _CHANGE_THE_RESULT if zero.get(key)]:
        raise UnfitError(f"{where}: zero_optimization.{lossy[0]} would change the result. Remove it.")
    devices = {(zero.get(key) or {}).get("device", "none") for key in ("offload_optimizer", "offload_param")}
    if "nvme" in devices:
        raise UnfitError(f'{where}: offloading to NVMe is not supported. Use "device": "cpu".')
    strategy = f"zero{zero['stage']}" + ("_offload" if zero["stage"] == 3 and "cpu" in devices else "")
    if execution.strategy not in ("auto", strategy):
        raise UnfitError(
            f"{where} asks for {strategy}, and execution.strategy is {execution.strategy}. Drop one of them."
        )
    if ignored := sorted(_FROM_RECIPE & values.keys()):
        say(f"{where}: {', '.join(ignored)} are not used, since the recipe decides them.")
    return strategy, _without_auto({key: value for key, value in values.items() if key not in _FROM_RECIPE})


def engine_config(
    strategy: str, users: dict[str, Any] | None, max_grad_norm: float | None, gpu_memory: int
) -> dict[str, Any]:
    """Return DeepSpeed's config. Its mixed precision stays off, since it would hold adapters and their sums in bf16."""
    config = json.loads(json.dumps(users) if users else shipped(f"deepspeed/{strategy}.json").read_text())
    zero = config["zero_optimization"]
    if zero["stage"] == 1:
        zero["overlap_comm"] = False  # it reduces once, at the step's end
    if gpu_memory and not users:
        share = min(1.0, gpu_memory / _SHIPPED_FOR)
        zero |= {key: int(value * share) for key, value in zero.items() if key.endswith(_HELD_ON_THE_GPU)}
    if not gpu_memory:
        # Buckets are allocated whole, and those that suit an H200 would fill a laptop.
        zero |= {"reduce_bucket_size": 2**22, "allgather_bucket_size": 2**22, "overlap_comm": False}
        for key in zero.keys() & {"offload_optimizer", "offload_param"}:
            zero[key] = (zero[key] or {}) | {"pin_memory": False}
    return dict(config) | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,  # steps have varying numbers of micro-batches
        "gradient_clipping": max_grad_norm or 0.0,  # left out, it would be 1.0
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the host too, and needs no compiler
    }
