"""Settle what an objective runs beside the trained model: a teacher, or a reference and its mismatched answers."""

from collections import Counter

from trainer.console import say, warn
from trainer.data.corpus import Corpus
from trainer.errors import UnfitError
from trainer.model.loading.source import ModelSource
from trainer.model.loading.teacher import KEY, about_teacher
from trainer.plan.sizes import Sizes
from trainer.recipe.objectives import Kto
from trainer.recipe.schema import Recipe

_BALANCED = (2 / 3, 3 / 2)  # the good answers' whole weight over the bad ones'. KTO's paper advises 1 to 4/3


def with_second_model(
    sizes: Sizes, recipe: Recipe, student: ModelSource, teacher: ModelSource | None, dtype: str
) -> Sizes:
    """Add the sizes of the teacher, or of the reference where that is a copy of the model."""
    if recipe.copies_reference:
        say("Reference: a frozen copy of the model")
        return sizes.model_copy(update={"second": sizes})
    if teacher is None:
        return sizes.model_copy(update={"cached_reference": recipe.caches_reference})
    import torch

    from trainer.model import measure
    from trainer.model.loading import load

    with about_teacher():
        model = load.empty_model(teacher.config(), torch.float32, teacher.trust_remote_code)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    say(f"Teacher: {teacher.name} ({type(model).__name__}, {parameters:,} parameters)")
    second = measure.measure(model, parameters, load.DTYPES[dtype])
    if second.vocabulary > sizes.vocabulary:
        say(f"  the last {second.vocabulary - sizes.vocabulary:,} rows of its head are padding, and are left out")
    elif second.vocabulary < sizes.vocabulary:
        padding = sizes.vocabulary - second.vocabulary
        say(f"  the last {padding:,} rows of the student's head are padding, and are left out")
    if teacher.folder == student.folder and recipe.adapter.start_from is None:
        warn(f"{KEY} is the model itself, so the loss is 0 and there is nothing to learn.")
    return sizes.model_copy(update={"second": second, "packs": sizes.packs and second.packs})


def check_labelled_steps(recipe: Recipe, corpus: Corpus) -> None:
    """Refuse steps that are too small to be mismatched, and warn where one label outweighs the other."""
    settings, counts = recipe.objective, Counter(corpus.train.store.contents.counts)
    if settings.entry.mismatches and recipe.training.batch_size < 2:
        raise UnfitError(
            f"{settings.title} takes its baseline from a step's prompts with each other's answers, and a step has one "
            "example. Set training.batch_size to 2 or more."
        )
    good, bad = counts["good_answers"], counts["bad_answers"]
    if not isinstance(settings, Kto) or not good + bad:
        return
    if not (good and bad):
        warn(f"every answer is labelled {'good' if good else 'bad'}, and KTO learns from both kinds. Check the data.")
    elif not _BALANCED[0] <= good * settings.desirable_weight / (bad * settings.undesirable_weight) <= _BALANCED[1]:
        weights = {"desirable_weight": max(1, bad / good), "undesirable_weight": max(1, good / bad)}
        advice = " ".join(f"objective.{key}={weight:.3g}" for key, weight in weights.items())
        warn(f"with their weights, the {good:,} good and {bad:,} bad answers are out of balance. {advice} evens them.")
