"""Find a recipe's teacher, check that it speaks the student's tokens, and load it frozen."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from trainer.errors import TrainerError, UnfitError
from trainer.model.loading.source import MINIATURE_PREFIX, ModelSource, find_architecture, find_model
from trainer.recipe.schema import Recipe

if TYPE_CHECKING:
    import torch

KEY = "objective.teacher"
TWIN = MINIATURE_PREFIX + "twin"  # a smoke run's teacher: the student's architecture with other random weights


@contextmanager
def about_teacher() -> Iterator[None]:
    """Make the messages about a model's files name the teacher's keys."""
    try:
        yield
    except TrainerError as error:
        error.args = (str(error).replace("model.name", KEY).replace("model.revision", f"{KEY}_revision"),)
        raise


def find_teacher(recipe: Recipe, student: ModelSource, pinned_commit: str | None = None) -> ModelSource | None:
    """Find the teacher's config and tokenizer, and refuse one that is unfit. No weight is fetched."""
    if recipe.teacher is None:
        return None
    if recipe.teacher.name == TWIN:
        from trainer.model.miniature.build import twin_of

        folder = twin_of(student.config(), student.tokenizer())
        return ModelSource(name=str(folder), folder=folder, trust_remote_code=student.trust_remote_code)
    with about_teacher():
        teacher = find_model(recipe.teacher, pinned_commit)
        teacher.weight_files()
        vocabulary = teacher.tokenizer().get_vocab()
        teacher.config()
    if difference := _difference(student.tokenizer().get_vocab(), vocabulary):
        raise UnfitError(
            f"{KEY}: {teacher.name} has another vocabulary than {student.name}: {difference}.\n"
            "Their predictions cannot be compared. Name a teacher with the same tokenizer, or have this one write "
            "replies, and train on those with objective.type=sft."
        )
    return teacher


def teacher_architecture(recipe: Recipe, student: ModelSource) -> ModelSource | None:
    """Find a source that has the teacher's config, and perhaps no more."""
    if recipe.teacher is None:
        return None
    with about_teacher():
        return student if recipe.teacher.name == TWIN else find_architecture(recipe.teacher)


def _difference(student: dict[str, int], teacher: dict[str, int]) -> str | None:
    if student == teacher:
        return None
    own, other = ({number: token for token, number in side.items()} for side in (student, teacher))
    first = min(number for number in own | other if own.get(number) != other.get(number))
    theirs, ours = (repr(side[first]) if first in side else "missing" for side in (other, own))
    difference = f"token {first} is {theirs} for the teacher and {ours} for the student"
    if len(teacher) != len(student):
        return f"it has {len(teacher):,} tokens and the student {len(student):,}, and {difference}"
    return difference


def load_frozen(source: ModelSource, dtype: "torch.dtype", device: "torch.device | None") -> Any:
    """Load a model that is never trained. On the meta device no weight is read; with none, they stay on the host."""
    from trainer.model.loading import load

    if device is not None and device.type == "meta":
        model = load.empty_model(source.config(), dtype, source.trust_remote_code)
    else:
        model = load.load_model(source, dtype, device=device)
    # A student that is padded larger may sample a row of its padding, which is no token and which this model lacks.
    last = model.config.get_text_config().vocab_size - 1
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: (ids[0].clamp(max=last), *ids[1:]))
    return model.requires_grad_(False).eval()
