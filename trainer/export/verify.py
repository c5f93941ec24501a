"""Compare a merged model's log-probabilities with those of the run's own result, on the CPU."""

import gc
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from trainer.console import say, size, warn
from trainer.errors import TrainerError
from trainer.generation.setup import context_length
from trainer.inference.result import Result
from trainer.inference.tuned import load_tuned
from trainer.model import adapters
from trainer.model.loading import load
from trainer.model.loading.source import ModelSource
from trainer.plan.machine import this_machine
from trainer.run.examples import read_examples

_TOKENS = 96  # of each example
_TEXTS = ["What is 12 times 7? It is 84.", "def area(width, height):\n    return width * height\n"]


def verify_merged(result: Result, folder: Path, rounded: bool) -> None:
    """Raise if the two differ by more than rounding explains, and else say what was compared.

    `rounded` says that the merged tensors are stored in less than fp32. The models are in memory one at a time.
    """
    needed, free = 6 * result.manifest.parameters, min(psutil.virtual_memory().available, this_machine().memory)
    if needed > free:
        warn(f"the export is not compared with the run: that needs {size(needed)} of memory, and {size(free)} is free.")
        return
    texts = ["".join(text for text, _ in shown.spans) for shown in read_examples(result.run)]
    what = f"{len(texts)} training examples" if texts else f"{len(_TEXTS)} fixed texts"
    length = min(_TOKENS, context_length(result.base.config()) or _TOKENS)
    rows = [result.tokenizer.encode(text, add_special_tokens=not texts)[-length:] for text in texts or _TEXTS]

    # What a quantizer makes of a weight depends on its dtype, so such a run is loaded in its own.
    is_quantized = result.recipe.model.quantization != "none"
    dtype = load.DTYPES[result.manifest.starts[-1].dtype] if is_quantized else torch.float32
    expected, effect = _run_scores(result, rows, dtype)
    gc.collect()
    merged = ModelSource(name=str(folder), folder=folder, trust_remote_code=result.recipe.model.trust_remote_code)
    error = float((_scores(load.load_model(merged, torch.float32).eval(), rows) - expected).abs().mean())

    found = f"log-probabilities of {len(expected):,} tokens in {what} differ from the run's by {error:.1e} on average"
    if result.has_adapter:
        found += f"; the adapter moves them by {effect:.1e}"
    tolerance = 0.05 + 0.5 * effect if rounded or dtype != torch.float32 else 1e-3 + 0.01 * effect
    if not error <= tolerance:
        advice = "If rounding is the cause, --dtype fp32 avoids it. " if rounded else ""
        raise TrainerError(
            f"The merged model is not the run's, so it is not kept: its {found}.\n"
            f"{advice}--no-check keeps the export all the same."
        )
    say(f"Checked: the merged model's {found}.")
    if rounded and result.has_adapter and error > 0.25 * effect:
        warn("rounding to the base's dtype has blurred much of what the adapter learnt. --dtype fp32 keeps it.")


def _run_scores(result: Result, rows: list[list[int]], dtype: torch.dtype) -> tuple[Tensor, float]:
    """Return the log-probabilities of the run as it was trained, and how far its adapter moves them on average."""
    tuned = load_tuned(result, dtype, torch.device("cpu")).eval()
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float32):
        scores = _scores(tuned, rows)
        if not result.has_adapter:
            return scores, 0.0
        with adapters.adapter_off(tuned):
            return scores, float((_scores(tuned, rows) - scores).abs().mean())


@torch.no_grad()
def _scores(model: Any, rows: list[list[int]]) -> Tensor:
    scores = []
    for ids in map(torch.tensor, rows):
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        scores.append(logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0])
    return torch.cat(scores)
