"""Find what a start keeps from an earlier run: the one that it resumes, replays or goes on from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainer.launch.topology import Topology
from trainer.recipe.schema import Recipe
from trainer.run import continuation
from trainer.run.differences import recipe_differences
from trainer.run.directory import on_ranks
from trainer.run.manifest import Manifest
from trainer.workflows.preflight.resume_from import Parent, find_parent


@dataclass(frozen=True)
class Pins:
    """The Hub commits of a run's first start, to which every later start keeps."""

    model: str | None = None
    data: Mapping[str, str] = field(default_factory=dict)
    earlier: Manifest | None = None
    teacher: str | None = None
    folder: Path | None = None  # which has the earlier run's copies of its inputs
    parent: Parent | None = None  # of a new run that goes on from another's checkpoint


def pinned(
    recipe: Recipe, topology: Topology, earlier: Manifest | None = None, replayed: Path | None = None
) -> tuple[Recipe, Pins]:
    """Complete a command's recipe with what an earlier run has fixed, and return that run's pins.

    `earlier` is the run in output.dir, or the one in the folder `replayed`. A batch size for each rank is multiplied
    by the ranks of its first start, so that it then stays fixed.
    """
    recipe = on_ranks(recipe, earlier.starts[0].world_size if earlier and earlier.starts else topology.ranks)
    name = recipe.training.resume_from
    parent = find_parent(name) if name and (earlier is None or replayed) else None
    if earlier:
        folder = replayed or Path(recipe.output.dir).expanduser()
        recipe = earlier.as_begun(recipe)
        return recipe, replace(_pins_of(earlier, recipe), folder=folder.absolute(), parent=parent)
    if parent is None:
        return recipe.changed("training", resumed_at=None), Pins()
    recipe = continuation.inherited(recipe, parent.manifest)
    continuation.require_carries_over(parent.name, parent.manifest, recipe_differences(parent.manifest.recipe, recipe))
    return recipe, replace(_pins_of(parent.manifest, recipe), folder=parent.folder, parent=parent)


def _pins_of(manifest: Manifest, recipe: Recipe) -> Pins:
    before, now = manifest.recipe.model, recipe.model
    same_model = (before.name, before.revision) == (now.name, now.revision)
    data = {name: commit for pin in manifest.data.values() for name, commit in pin.revisions.items()}
    teacher = manifest.teacher if manifest.recipe.objective.taught_by == recipe.objective.taught_by else None
    return Pins(manifest.model.revision if same_model else None, data, manifest, teacher.revision if teacher else None)
