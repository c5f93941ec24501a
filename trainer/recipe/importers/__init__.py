"""Read the configs of other trainers, Axolotl and LLaMA-Factory, as recipes. docs/start/importing.md describes how."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from trainer.errors import UnfitError
from trainer.recipe import text
from trainer.recipe.importers.translation import Keys, Table, Translation


@dataclass(frozen=True)
class Importer:
    trainer: str
    table: Table
    translate: Callable[[Keys], None]


_AXOLOTL_ALONE = {"datasets", "pretraining_dataset", "sequence_len", "micro_batch_size"}
_LLAMA_FACTORY_ALONE = {"model_name_or_path", "finetuning_type", "cutoff_len"}


def importer_for(names: Collection[str]) -> Importer | None:
    """Tell whose config a file is from its top-level keys. The Ornith layout has `base_model` too, but no data.

    An importer is imported only when it is needed, so that a recipe of ours loads quickly.
    """
    if {"model", "extends", "data", "train_params"}.intersection(names):
        return None
    if "base_model" not in names and _LLAMA_FACTORY_ALONE.intersection(names):
        from trainer.recipe.importers.llama_factory import config as llama_factory
        from trainer.recipe.importers.llama_factory import keys as llama_factory_keys

        return Importer("LLaMA-Factory", llama_factory_keys.CONFIG, llama_factory.translate)
    if _AXOLOTL_ALONE.intersection(names):
        from trainer.recipe.importers.axolotl import config as axolotl
        from trainer.recipe.importers.axolotl import keys as axolotl_keys

        return Importer("Axolotl", axolotl_keys.CONFIG, axolotl.translate)
    return None


def translate(content: str, source: str, overrides: Mapping[str, Any]) -> Translation | None:
    """Translate a file if it is another trainer's config, or raise UnfitError with all that stands in the way.

    `overrides` are values for that trainer's own keys.
    """
    names = text.top_level_keys(content)
    if {"model", "train_dataset"}.issubset(names) and "data" not in names:
        raise UnfitError(
            f"{source}: `model` with `train_dataset` is the layout of LLaMA-Factory's v1 trainer, which is not read.\n"
            "Give a config in its usual layout, with model_name_or_path, or start a recipe with `trainer init`."
        )
    if (importer := importer_for(names)) is None:
        return None
    result = Translation(importer.trainer, source, overridden=list(overrides))
    lines = {key: line for key, line in text.key_lines(content).items() if key[0] not in overrides}
    keys = Keys(text.parse(content, source, last_wins=True) | dict(overrides), importer.table, result, lines)
    for name in dict.fromkeys(name for name in names if names.count(name) > 1):
        keys.differs(name, "it is given more than once, and the last counts")
    importer.translate(keys)
    keys.finish()
    if result.refusals:
        raise UnfitError(
            "\n".join([f"{source} is read as a config of {importer.trainer}, and cannot be run:", *result.refusals])
        )
    return result
