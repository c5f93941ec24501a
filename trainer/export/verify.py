"""Compare a merged model's log-probabilities with those of the run's own result, on the CPU."""

import gc
from contextlib import nullcontext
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

    tuned = load_tuned(result, torch.float32, torch.device("cpu"), quantized=False).eval()
    wanted = _scores(tuned, rows)
    with adapters.adapter_off(tuned) if result.has_adapter else nullcontext():
        effect = float((_scores(tuned, rows) - wanted).abs().mean()) if result.has_adapter else 0.0
    del tuned
    gc.collect()
    merged = ModelSource(name=str(folder), folder=folder, trust_remote_code=result.recipe.model.trust_remote_code)
    error = float((_scores(load.load_model(merged, torch.float32).eval(), rows) - wanted).abs().mean())

    found = f"log-probabilities of {len(wanted):,} tokens in {what} differ from the run's by {error:.1e} on average"
    found += f"; the adapter moves them by {effect:.1e}" * result.has_adapter
    if not error <= (0.05 + 0.5 * effect if rounded else 1e-3 + 0.01 * effect):
        raise TrainerError(
            f"The merged model is not the run's, so it is not kept: its {found}.\n"
            + "If rounding is the cause, --dtype fp32 avoids it. " * rounded
            + "--no-check keeps the export all the same."
        )
    say(f"Checked: the merged model's {found}.")
    if rounded and result.has_adapter and error > 0.25 * effect:
        warn("rounding to the base's dtype has blurred much of what the adapter learnt. --dtype fp32 keeps it.")


@torch.no_grad()
def _scores(model: Any, rows: list[list[int]]) -> Tensor:
    scores = []
    for ids in map(torch.tensor, rows):
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        scores.append(logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0])
    return torch.cat(scores)
