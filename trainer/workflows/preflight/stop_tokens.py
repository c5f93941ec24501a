"""Train the row of a stop token that the base never learnt. An adapter alone would never learn to end a reply."""

from typing import TYPE_CHECKING, Any

from trainer.console import say
from trainer.engine.job import Job
from trainer.errors import UnfitError
from trainer.run.manifest import Manifest
from trainer.workflows.preflight.start_from import with_start

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLE = 2048  # ordinary tokens, which show how large and how far apart trained rows are


def settle_stop_rows(job: Job, earlier: Manifest | None = None) -> None:
    """Add those rows to what `job` trains. A run keeps the ones that it began with.

    A new run reads the base's head, so nothing is settled while the weights are not on this disk.
    """
    source = job.source
    if job.recipe.adapter.type == "none" or source.is_random:
        tokens = []
    elif earlier is not None:
        tokens = earlier.model.trained_stops
    elif source.is_on_disk:
        tokens = _for_new_run(job)
    else:
        return
    job.source = source.with_trained_stops(tokens)
    if tokens:
        from trainer.model.loading.tokens import trained_rows

        skeleton, whole = _skeleton(job)
        matrices = len(trained_rows(skeleton, whole) or ())
        job.sizes.trainable += len(tokens) * matrices * skeleton.get_input_embeddings().weight.shape[1]
        say(f"Also trained: the embedding of {' and '.join(tokens)}, which ends replies and is untrained in the base")


def _for_new_run(job: Job) -> list[str]:
    untrained = _untrained_stops(job)
    if untrained and job.recipe.objective.samples_on_server:
        raise UnfitError(
            f"objective.sampler=vllm: replies end with {' and '.join(untrained)}, whose embedding is untrained in "
            f"{job.source.name}, and vLLM takes no trained embedding from an adapter.\n"
            "Set objective.sampler=trainer, or start from the instruction-tuned model."
        )
    if untrained and job.start:  # the adapter that it starts from needs those rows too, which it gets from the base
        _, job.start = with_start(job.recipe.changed("model", add_tokens=[*job.recipe.model.add_tokens, *untrained]))
    return untrained


def _skeleton(job: Job) -> tuple[Any, list[str]]:
    """Return the model on the meta device, and the names of the modules that the adapter trains whole."""
    from trainer.model.adapters.targets import resolve_targets
    from trainer.model.loading import load

    skeleton = load.empty_model(job.source.config(), load.DTYPES["fp32"], job.source.trust_remote_code)
    return skeleton, resolve_targets(skeleton, job.recipe.adapter, job.source.by_name).whole


def _untrained_stops(job: Job) -> list[str]:
    """Return the stop tokens whose rows in the base's head are untrained, and that the recipe does not train."""
    from trainer.export.stored import Stored

    source = job.source
    tokens = [token for token in job.stop_tokens if token not in source.added_tokens]
    if not tokens:
        return []
    skeleton, whole = _skeleton(job)
    head = next(name for name, module in skeleton.named_modules() if module is skeleton.get_output_embeddings())
    stored, parameters = Stored(source, skeleton), [f"{head}.weight", *skeleton.all_tied_weights_keys.values()]
    keys = [key for name in parameters for key, place in stored.places.items() if place.parameter == name]
    if head in whole or not keys:
        return []
    matrix, tokenizer = stored.read(keys[0]), source.tokenizer()
    reserved = [at for at in [*tokenizer.added_tokens_decoder, *range(len(tokenizer), len(matrix))] if at < len(matrix)]
    ids = dict(zip(tokens, tokenizer.convert_tokens_to_ids(tokens), strict=True))
    return [token for token, at in ids.items() if at in reserved and is_untrained(matrix, at, reserved)]


def is_untrained(matrix: "Tensor", token: int, reserved: list[int]) -> bool:
    """Say whether a row is all but zero, or all but equal to another reserved token's.

    Tokens that pretraining never saw got the same gradient at every step, so weight decay leaves their rows alike.
    """
    ordinary, row = matrix[:: max(1, len(matrix) // _SAMPLE)].float(), matrix[token].float()
    spread = (ordinary - ordinary.mean(0)).norm(dim=1).median()
    distances = (matrix[[at for at in reserved if at != token]].float() - row).norm(dim=1)
    return bool(row.norm() < 0.1 * spread or (distances < 0.1 * spread).any())
