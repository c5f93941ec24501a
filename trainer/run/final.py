"""Tell whether a run has a result that can be called finished."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from trainer.console import warn
from trainer.recipe.schema import Recipe
from trainer.run.manifest import Manifest
from trainer.run.metrics import read_metrics


def has_whole_result(run: Path, manifest: Manifest) -> bool:
    """Tell whether the run has finished, and final/ has all its files at their full length."""
    if manifest.status != "finished" or not (run / "final").is_dir():
        return False
    cause = _damage(run / "final", has_adapter=manifest.recipe.adapter.type != "none")
    if cause:
        warn(f"{run / 'final'} is damaged ({cause}). It is written again, from the newest checkpoint on.")
    return cause is None


def _damage(final: Path, has_adapter: bool) -> str | None:
    index = final / "model.safetensors.index.json"
    needed = ["adapter_config.json", "adapter_model.safetensors"] if has_adapter else ["config.json"]
    needed += ["tokenizer_config.json", "generation_config.json"]
    for path in sorted(final.iterdir()):
        try:
            if path.suffix == ".json":
                value = json.loads(path.read_bytes())
                if path == index:
                    needed += value["weight_map"].values()
            elif path.suffix == ".safetensors":
                with safe_open(path, "numpy"):  # compares the header with the file's length
                    pass
            elif path.suffix == ".jinja" and not path.stat().st_size:
                return f"{path.name} is empty"
        except (OSError, ValueError, KeyError, SafetensorError):
            return f"{path.name} is cut short or cannot be read"
    if not has_adapter and not index.exists():
        needed.append("model.safetensors")
    return next((f"{name} is missing" for name in needed if not (final / name).is_file()), None)


def why_nothing_was_learnt(run: Path, recipe: Recipe) -> str | None:
    """Explain a run in which no step changed the weights, unless its recipe sets the learning rate to 0."""
    steps = [line for line in read_metrics(run) if "grad_norm" in line]
    if not recipe.training.learning_rate or not steps or any(s["grad_norm"] and s["learning_rate"] for s in steps):
        return None
    if recipe.teacher and not any(line["loss"] for line in steps):  # which is how people test a set-up
        warn("the model predicted just as its teacher does in every step, so there was nothing to learn.")
        return None
    if not any(line["learning_rate"] for line in steps):
        return "No step had a learning rate above 0, so nothing was trained. Add --restart to train it afresh."
    if all(line.get("no_spread") == 1 for line in steps):
        return (
            "No group's replies ever differed in reward, so nothing was trained. Read the samples in metrics.jsonl. "
            "Give part marks, use other prompts, or raise objective.samples, temperature or max_new_tokens."
        )
    return (
        "No step had both a gradient and a learning rate above 0, so nothing was trained. Look at the data with "
        "`trainer preview`: a pair whose answers are the same, for one, teaches nothing."
    )
