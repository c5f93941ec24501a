"""The types that recipe keys have, and the base class of a recipe's sections."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from trainer.recipe.patterns import checked_pattern

REGEX = "re:"  # begins a regular expression, where a module's name would stand


def no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def as_list(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str) else value


def is_jinja(setting: str) -> bool:
    """Tell a chat template that is written out in a recipe from the name of one."""
    return "{%" in setting or "{{" in setting


def _whole_from_one(value: float) -> float:
    if value >= 1 and value != int(value):
        raise ValueError("expected a share below 1, or a whole number of steps")
    return int(value) if value >= 1 else value


def _patterns_compile(names: list[str]) -> list[str]:
    for name in names:
        if name.startswith(REGEX):
            checked_pattern(name.removeprefix(REGEX))
    return names


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("expected the name of an encoding, like utf-8, cp1252 or shift_jis") from None
    return name


Count = Annotated[int, Field(ge=1), BeforeValidator(no_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(no_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(no_boolean)]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(no_boolean)]
ShareOrSteps = Annotated[int | float, Field(ge=0), BeforeValidator(no_boolean), AfterValidator(_whole_from_one)]
Text = Annotated[str, Field(min_length=1)]
Encoding = Annotated[Text, AfterValidator(_known_encoding)]
Names = Annotated[list[Text], BeforeValidator(as_list)]
Pattern = Annotated[Text, AfterValidator(checked_pattern)]
Modules = Annotated[Names, AfterValidator(_patterns_compile)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )
