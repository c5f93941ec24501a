"""Gather what a plan needs: the model's config, and the data's size where that can be had without a download."""

from dataclasses import replace

from trainer.batching.partition import image_tokens, partition
from trainer.batching.schedule import Schedule
from trainer.data import sources
from trainer.data.corpus import open_corpus
from trainer.engine.strategies.zero_config import users_config
from trainer.errors import UnfitError
from trainer.model.loading.source import find_architecture, find_model
from trainer.model.loading.teacher import teacher_architecture
from trainer.plan.choose import choose_execution
from trainer.plan.forecast import Load, Plan, make_plan
from trainer.plan.gpus import NETWORK_GBIT, parse_gpus
from trainer.plan.machine import Machine, this_machine
from trainer.plan.memory import Footprint
from trainer.plan.optimizers import require_pairing
from trainer.plan.partitioning import chosen_partitioning, cost_model
from trainer.plan.tower import expects_images
from trainer.recipe.objectives import Sampling
from trainer.recipe.schema import Recipe
from trainer.run.directory import on_ranks
from trainer.storage import buckets, hub
from trainer.workflows.preflight.check import (
    inspect_model,
    longest_example,
    prepare_data,
    with_examples_per_step,
)
from trainer.workflows.preflight.pins import Pins
from trainer.workflows.preflight.start_from import with_start

_STEPS_SAMPLED = 32
_MANY_TOKENS = 1e12  # enough to fill any cache


def estimate(
    recipe: Recipe,
    gpus: str | None,
    tokens: float | None,
    price: float | None,
    host_memory: float | None = None,
    network: float | None = None,
) -> Plan:
    """Plan a run on GPUs named like 8xH200, or else on this machine. `host_memory` is a node's, in GiB.

    `network` is what a node can send, in Gbit/s.
    """
    machine, ranks = parse_gpus(gpus) if gpus is not None else (here := this_machine(), max(1, len(here.gpus)))
    if host_memory is not None:
        machine = machine.model_copy(update={"memory": int(host_memory * 2**30)})
    return plan(on_ranks(recipe, ranks), machine, ranks, tokens, price, network or NETWORK_GBIT)


def plan(
    recipe: Recipe,
    machine: Machine,
    ranks: int,
    tokens: float | None,
    price: float | None,
    network: float = NETWORK_GBIT,
) -> Plan:
    strategy, _ = users_config(recipe.execution)
    require_pairing(recipe, strategy)
    recipe, _ = with_start(recipe)
    length = recipe.data.max_length
    sampling = recipe.objective.sampling
    longest = length * recipe.objective.kind.width + (sampling.max_new_tokens if sampling else 0)
    if recipe.training.batch_tokens:  # until the data says how long its examples are
        recipe = recipe.changed("training", batch_size=max(1, round(recipe.training.batch_tokens / longest)))
    source = find_architecture(recipe.model)
    sizes = inspect_model(recipe, source, machine, teacher_architecture(recipe, source))
    footprint = Footprint(recipe, sizes, machine, ranks, min(ranks, len(machine.gpus) or ranks), network)
    if tokens is not None and sampling:
        load = _sampled_load(recipe, sampling, tokens)
        footprint, load = _with_assumed_images(
            footprint, load, tokens, load.steps * recipe.training.batch_size * length
        )
    elif tokens is not None:
        steps = recipe.training.max_steps
        total = steps * recipe.training.batch_size * longest if steps else tokens * recipe.training.epochs
        origin = f"Every row is taken to have {length:,} tokens (data.max_length), all trained and none shared."
        load = Load(longest, origin, total, total, total * length / 2)
        footprint, load = _with_assumed_images(footprint, load, tokens, total)
    else:
        try:
            footprint, load = _prepared_load(footprint, strategy)
        except UnfitError as error:
            missing = f"For hours, give --tokens; the data is not at hand: {str(error).splitlines()[0]}"
            load = Load(longest, f"Rows are taken to have {length:,} tokens. {missing}")
            footprint, load = _with_assumed_images(footprint, load, _MANY_TOKENS, 0)
    return make_plan(footprint, strategy, load, price)


def _with_assumed_images(footprint: Footprint, load: Load, of_epoch: float, of_run: float) -> tuple[Footprint, Load]:
    """Give each row of a recipe that is meant for images one of its own, given the rows' tokens."""
    recipe, tower = footprint.recipe, footprint.sizes.tower
    if tower is None or not expects_images(recipe):
        return footprint, load
    tower = tower.model_copy(update={"largest_image": recipe.data.max_length // 2, "distinct_tokens": of_epoch / 2})
    origin = f"Half of each row is taken to be an image that no other row has. {load.origin}"
    sizes = footprint.sizes.model_copy(update={"tower": tower})
    return replace(footprint, sizes=sizes), replace(load, origin=origin, image_tokens=of_run / 2)


def _sampled_load(recipe: Recipe, sampling: Sampling, tokens: float) -> Load:
    """Return the work of an on-policy run whose prompts have `tokens` tokens in all."""
    training, length, reply = recipe.training, recipe.data.max_length, sampling.max_new_tokens
    steps = training.max_steps or tokens / length * training.epochs / training.batch_size
    prompts, targets = steps * training.batch_size, sampling.samples * reply
    pairs = length**2 / 2 + targets * (length + reply / 2)
    origin = f"Every prompt is taken to have {length:,} tokens (data.max_length), shared by its replies alone."
    return Load(length + reply, origin, prompts * (length + targets), prompts * targets, prompts * pairs, steps=steps)


def _prepared_load(footprint: Footprint, strategy: str) -> tuple[Footprint, Load]:
    recipe, sizes = footprint.recipe, footprint.sizes
    for path in (source.path for source in recipe.data.train_sources()):
        on_hub = hub.looks_like_id(path) and not sources.format_of(path) and sources.anchored(path) == path
        in_bucket = buckets.is_url(path) and not buckets.is_cached(path)
        if in_bucket or (on_hub and not hub.snapshot_folder(path, "dataset", "").is_dir()):
            raise UnfitError(f"{path} has not been downloaded (`trainer prepare` does that).")
    data = prepare_data(recipe, find_model(recipe.model), Pins())
    corpus = open_corpus(recipe, data.train, data.held_out)
    if not len(corpus.train):
        raise UnfitError("it has no example to train on (`trainer check` says why).")
    recipe = with_examples_per_step(recipe, corpus)
    sizes = sizes.for_corpus(corpus)
    footprint = replace(footprint, recipe=recipe, sizes=sizes)
    schedule, longest = Schedule.of(recipe, corpus.train), longest_example(recipe, corpus)
    cost = cost_model(recipe, sizes, corpus, footprint.ranks)
    choices = choose_execution(footprint, strategy, longest, cost)
    partitioning = chosen_partitioning(recipe, sizes, choices, footprint.ranks)
    sampled = min(_STEPS_SAMPLED, schedule.steps, schedule.steps_per_epoch)
    examples = tokens = targets = pairs = of_images = 0.0
    for step in range(1, sampled + 1):
        given = [corpus.train.planned(position) for position in schedule.positions(step)]
        ranks = partition(given, partitioning)
        micros = [micro for rank in ranks for micro in rank]
        of_images += sum(image_tokens(each for micro in rank for each in micro.sequences) for rank in ranks)
        examples += len(given)
        tokens += sum(micro.tokens for micro in micros)
        pairs += sum(partitioning.pairs(micro) for micro in micros)
        targets += sum(sequence.targets for example in given for sequence in example)
    scale = schedule.steps / schedule.steps_per_epoch * len(corpus.train) / examples
    origin = f"The work of {schedule.steps:,} steps is scaled from the first {sampled} of the prepared data."
    work = tokens * scale, targets * scale, pairs * scale
    return footprint, Load(longest, origin, *work, cost, schedule.steps, of_images * scale)
