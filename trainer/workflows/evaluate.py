"""Compare the base and the tuned model on held-out data, for `trainer eval` and `Run.evaluate`."""

import json
from pathlib import Path

from trainer.errors import UnfitError
from trainer.evaluation.held_out import find_held_out
from trainer.inference.result import Result
from trainer.recipe.rewards import placeless
from trainer.run.evaluation import Evaluation
from trainer.storage import outputs


def evaluate(
    result: Result,
    data: str | None = None,
    rows: int | None = None,
    batch_size: int | None = None,
    max_new_tokens: int | None = None,
    replies: Path | None = None,
) -> Evaluation:
    """Measure both models. Figures of the run's own result on its own held-out data are also kept in eval.json."""
    if replies is not None and (replies.is_dir() or not replies.parent.is_dir()):
        raise UnfitError(f"--replies: {replies} cannot be written. Name a file in a folder that exists.")
    held_out = find_held_out(result, data)
    if replies is not None:
        outputs.require_replaceable(
            replies, "--replies", [file.path for found in held_out.found for file in found.files]
        )
    from trainer.evaluation.evaluate import Settings, evaluate

    settings = Settings(rows, batch_size, max_new_tokens, every_reply=replies is not None)
    evaluation, records = evaluate(result, held_out, settings)
    if replies is not None:
        outputs.replace(
            replies, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "--replies"
        )
    now, then = (
        (recipe.data, placeless(recipe.objective.scored_by)) for recipe in (result.recipe, result.manifest.recipe)
    )
    if data is None and now == then and not result.is_checkpoint:
        evaluation.write(result.run)
    return evaluation
