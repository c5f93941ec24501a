"""One start of a run: the checks, the run directory, and then the ranks, here or under a launcher."""

import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainer import errors
from trainer.batching.schedule import Schedule
from trainer.console import redact, size, started_by_launcher
from trainer.data import sources
from trainer.data.corpus import Prepared, Split
from trainer.data.examples import sequence_names
from trainer.data.prepare import code_digest
from trainer.engine.job import Job
from trainer.engine.rank import run_rank
from trainer.errors import UnfitError
from trainer.launch.container import require_volume, warn_of_small_shm
from trainer.launch.outcome import Outcome
from trainer.launch.supervisor import supervise
from trainer.launch.topology import find_topology
from trainer.launch.watch import Watch
from trainer.model.loading.source import ModelSource
from trainer.model.loading.teacher import about_teacher
from trainer.plan.machine import this_machine
from trainer.plan.optimizers import state_bytes
from trainer.recipe import user_code
from trainer.recipe.plugins import code_hashes, objective_hash, with_plugins
from trainer.recipe.rewards import renamed
from trainer.recipe.schema import Recipe, Source
from trainer.run import checkpoints, corrections, directory
from trainer.run.examples import write_examples
from trainer.run.final import has_whole_result
from trainer.run.manifest import DataPin, Manifest, ModelPin, read_manifest, this_environment
from trainer.storage.files import file_digest, free_bytes
from trainer.sync import publish
from trainer.workflows.attempt import Attempt
from trainer.workflows.preflight.check import Pins, preflight, require_fit_data, with_batch_size
from trainer.workflows.preflight.start_from import keep_start
from trainer.workflows.preflight.stop_tokens import warn_of_untrained_stops
from trainer.workflows.preflight.vllm_server import require_server
from trainer.workflows.smoke import default_smoke_dir
from trainer.workflows.trust import record_code


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    smoke: bool = False
    nproc: int | None = None
    launcher: str | None = None
    restart: bool = False
    replay_of: Manifest | None = None


def start(request: Request, watch: Watch, held: ExitStack) -> Outcome:
    """Check the request, open its run directory and train, and return how that ended.

    `held` keeps the run's lock until the caller has recorded the end, through `watch.on_exit` and `watch.on_end`.
    """
    attempt = Attempt(request.recipe, find_topology(request.nproc, 0))
    run, is_main, output = attempt.run, attempt.is_main, request.recipe.output
    watch.on_end = attempt.close
    attempt.open(held, request.restart)
    machine = this_machine(must_work=True)
    topology = find_topology(request.nproc, len(machine.gpus))
    warn_of_small_shm(topology.local_ranks)
    if is_main:
        publish.before_start(request.recipe, run, request.restart)

    earlier = None if request.restart else read_manifest(run)
    if earlier is None and not request.smoke and not request.replay_of:
        require_volume(request.recipe, has_gpus=bool(machine.gpus))
    # A smoke run in its default folder is there to be repeated; only an interrupted one is resumed.
    disposable = request.smoke and output.dir == default_smoke_dir(request.recipe) and not output.remote
    recipe = with_batch_size(with_plugins(request.recipe), topology, earlier)
    pinned = request.replay_of or earlier
    if pinned and not (disposable and pinned.smoke and pinned.status == "finished"):
        recipe = pinned.as_begun(recipe)
    changes = directory.recipe_differences(earlier.recipe, recipe) if earlier else []
    if earlier and changes and not (disposable and earlier.smoke):
        raise directory.refusal(run, changes)

    job = preflight(recipe, topology, machine, pins_of(pinned, recipe), must_fit=True)
    manifest = manifest_of(job, request.smoke)
    record_code(manifest)
    finished = earlier is not None and not (disposable and earlier.smoke) and has_whole_result(run, earlier)
    if earlier and finished and corrections.is_corrected(earlier, manifest):
        manifest = earlier  # its tokens no longer matter
    else:
        with corrections.explaining(earlier, manifest):
            require_fit_data(job.summary, recipe)
    if request.replay_of and (changes := directory.differences(request.replay_of, manifest)):
        raise UnfitError("The run cannot be replayed:\n" + "".join(f"  {line}\n" for line in changes) + "Restore them.")

    changes = directory.differences(earlier, manifest) if earlier else []
    replace = earlier is not None and disposable and earlier.smoke and bool(changes or earlier.status == "finished")
    if earlier and not replace:
        if changes and finished:
            raise directory.refusal(run, changes)
        if changes:
            corrections.go_on(run, earlier, manifest, recipe.data.on_changed_tokens == "continue", record=is_main)
        if finished:
            attempt.begin_uploads()
            return Outcome(code=errors.FINISHED, message=f"This run is already finished: {run / 'final'}" * is_main)

    if is_main:
        require_server(job, must_answer=True)
    if is_main and not job.source.is_random:
        _require_disk(job, manifest.steps)
    was_on_disk = job.source.is_on_disk
    job.source.fetch_weights(expected_bytes=2 * job.sizes.parameters)
    if job.teacher and job.sizes.second:
        with about_teacher():
            job.teacher.fetch_weights(expected_bytes=2 * job.sizes.second.parameters)
    if not was_on_disk:  # or the checks have looked already
        warn_of_untrained_stops(job)
    if is_main:
        if request.restart:
            attempt.set_aside()
        elif replace:
            directory.clear(run)
        hardware = {"world_size": job.ranks, "strategy": job.choices.strategy, "dtype": job.choices.dtype}
        directory.begin(run, manifest, this_environment().model_dump() | hardware | {"hardware": machine.model_dump()})
        keep_start(job.start, run)
        names = partial(sequence_names, recipe.objective.kind)
        write_examples(run, job.corpus().train, job.source.tokenizer(), recipe.trains_on_pairs, names)
        attempt.begin_uploads()
    watch.on_exit = partial(directory.end, run, record=is_main)

    if started_by_launcher() or (job.ranks == 1 and request.launcher is None):
        return run_rank(job, watch)
    return supervise(job.model_dump_json(), topology, request.launcher or "torchrun", machine.cores)


def pins_of(manifest: Manifest | None, recipe: Recipe) -> Pins:
    if manifest is None:
        return Pins()
    before, now = manifest.recipe.model, recipe.model
    same_model = (before.name, before.revision) == (now.name, now.revision)
    data = {name: commit for pin in manifest.data.values() for name, commit in pin.revisions.items()}
    teacher = manifest.teacher if manifest.recipe.objective.taught_by == recipe.objective.taught_by else None
    return Pins(manifest.model.revision if same_model else None, data, manifest, teacher.revision if teacher else None)


def _anchored(recipe: Recipe) -> Recipe:
    """Make local paths absolute, so that the stored recipe means the same from any folder."""

    def anchor(value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if isinstance(value, Source):
            return value.model_copy(update={"path": anchor(value.path)})
        return sources.anchored(value) if isinstance(value, str) else value

    data = recipe.data
    template = anchor(data.chat_template) if data.template_file else data.chat_template
    recipe = recipe.changed("data", train=anchor(data.train), eval=anchor(data.eval), chat_template=template)
    recipe = recipe.changed("data", transform=data.transform and user_code.anchored(data.transform))
    recipe = recipe.changed("execution", deepspeed_config=anchor(recipe.execution.deepspeed_config))
    recipe = recipe.model_copy(update={"plugins": [user_code.anchored(place) for place in recipe.plugins]})
    recipe = recipe.changed("evaluation", metrics=[user_code.anchored(name) for name in recipe.evaluation.metrics])
    if rewards := recipe.objective.scored_by:
        recipe = recipe.changed("objective", rewards=renamed(rewards, user_code.anchored))
    recipe = recipe.changed("adapter", start_from=anchor(recipe.adapter.start_from))
    if recipe.teacher:
        recipe = recipe.changed("objective", teacher=anchor(recipe.teacher.name))
    return recipe.changed("model", name=anchor(recipe.model.name))


def _labels_redacted(recipe: Recipe) -> Recipe:
    """Take credentials out of the trackers' labels and the server's address. All that shapes a run stays as typed."""
    labels = recipe.output.model_dump(include={"tracker_project", "tracker_entity", "tracker_run"}, exclude_none=True)
    recipe = recipe.changed("output", **{key: redact(label) for key, label in labels.items()})
    if recipe.execution.vllm_url:
        recipe = recipe.changed("execution", vllm_url=redact(recipe.execution.vllm_url))
    return recipe


def manifest_of(job: Job, smoke: bool) -> Manifest:
    corpus = job.corpus()

    def model_pin(source: ModelSource) -> ModelPin:
        return ModelPin(name=source.name, revision=source.commit, hash=source.identity(), by_name=source.by_name)

    def pin(split: Split, prepared: Prepared) -> DataPin:
        files = {file.name: file.digest for file in prepared.files}
        return DataPin(hash=split.digest, files=files, revisions=prepared.commits, code=code_digest())

    data = {"train": pin(corpus.train, job.train)}
    if corpus.held_out is not None:
        data["eval"] = pin(corpus.held_out, job.held_out or job.train)
    return Manifest(
        **this_environment().model_dump(),
        id=uuid.uuid4().hex,
        smoke=smoke,
        recipe=_labels_redacted(_anchored(job.recipe)).changed("data", on_changed_tokens="error"),  # for one start
        model=model_pin(job.source),
        teacher=model_pin(job.teacher) if job.teacher else None,
        data=data,
        plugins=code_hashes(job.recipe),
        start_hash=job.start and file_digest(job.start),
        objective_hash=objective_hash(job.recipe),
        steps=Schedule.of(job.recipe, len(corpus.train)).steps,
        parameters=job.sizes.parameters,
        trainable_parameters=job.sizes.trainable,
        template_extended=job.template_extended,
        data_summary=job.summary.model_dump(mode="json"),
    )


def _require_disk(job: Job, steps: int) -> None:
    """Require room for the checkpoints that are sure to be kept, the one being written, and final/."""
    output = job.recipe.output
    every = Schedule.of(job.recipe, job.summary.examples).in_steps(output.save_every) or steps
    at_once = min(-(-steps // every), output.keep + 1 if output.keep else steps)
    at_once += bool(job.recipe.evaluation.best)
    count = max(1, at_once - len(checkpoints.steps(job.run)))
    weights, state = 4 * job.sizes.trainable, state_bytes(job.recipe, job.sizes)
    needed, free = round((weights + state) * count + weights), free_bytes(job.run)
    if needed > free:
        raise UnfitError(
            f"The disk under {job.run} has {size(free)} free, and {count} checkpoint(s) and the result need "
            f"{size(needed)}.\nMake room, lower output.keep, or set output.dir to a larger disk."
        )
