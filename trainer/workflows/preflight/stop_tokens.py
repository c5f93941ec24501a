"""Warn where the chat template ends replies with a token that the base never learnt, and the run does not train."""

import json
from typing import TYPE_CHECKING

from trainer.console import warn
from trainer.engine.job import Job

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLE = 2048  # ordinary tokens, which show how large and how far apart trained rows are


def warn_of_untrained_stops(job: Job) -> None:
    """Read a few rows of the base's head, if its weights are on this disk."""
    source, adapter = job.source, job.recipe.adapter
    tokens = [token for token in job.stop_tokens if token not in source.added_tokens]
    if adapter.type == "none" or not tokens or source.is_random or not source.is_on_disk:
        return
    from trainer.export.stored import Stored
    from trainer.model.adapters.targets import matching
    from trainer.model.loading import load

    skeleton, tokenizer = (
        load.empty_model(source.config(), load.DTYPES["fp32"], source.trust_remote_code),
        source.tokenizer(),
    )
    head = next(name for name, module in skeleton.named_modules() if module is skeleton.get_output_embeddings())
    if any(matching([head], target) for target in adapter.train_modules):
        return
    stored, parameters = Stored(source, skeleton), [f"{head}.weight", *skeleton.all_tied_weights_keys.values()]
    keys = [key for name in parameters for key, place in stored.places.items() if place.parameter == name]
    if not keys:
        return
    matrix = stored.read(keys[0])
    reserved = [at for at in [*tokenizer.added_tokens_decoder, *range(len(tokenizer), len(matrix))] if at < len(matrix)]
    ids = dict(zip(tokens, tokenizer.convert_tokens_to_ids(tokens), strict=True))
    if untrained := [token for token, at in ids.items() if at in reserved and is_untrained(matrix, at, reserved)]:
        cure = json.dumps([*job.recipe.model.add_tokens, *untrained], ensure_ascii=False)
        warn(
            f"replies end with {' and '.join(untrained)}, whose embedding is untrained in {source.name}. An adapter "
            f"leaves embeddings as they are, so the model will not learn to stop.\nTo train that row, add "
            f"model.add_tokens='{cure}'; or start from the instruction-tuned model."
        )


def is_untrained(matrix: "Tensor", token: int, reserved: list[int]) -> bool:
    """Say whether a row is all but zero, or all but equal to another reserved token's.

    Tokens that pretraining never saw got the same gradient at every step, so weight decay leaves their rows alike.
    """
    ordinary, row = matrix[:: max(1, len(matrix) // _SAMPLE)].float(), matrix[token].float()
    spread = (ordinary - ordinary.mean(0)).norm(dim=1).median()
    distances = (matrix[[at for at in reserved if at != token]].float() - row).norm(dim=1)
    return bool(row.norm() < 0.1 * spread or (distances < 0.1 * spread).any())
