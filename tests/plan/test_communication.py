"""The plan counts what ranks exchange, says what limits a step, and keeps weights within a node where they fit."""

from dataclasses import replace

import pytest

from trainer.model.loading.source import find_architecture
from trainer.plan.choose import choose_execution
from trainer.plan.forecast import Load, make_plan
from trainer.plan.gpus import parse_gpus
from trainer.plan.memory import Footprint
from trainer.recipe.load import load_recipe
from trainer.workflows.preflight.check import inspect_model

TOKENS = 1e8
LOAD = Load(32768, "", TOKENS, TOKENS, TOKENS * 16384)


@pytest.fixture(scope="module")
def glm():
    recipe = load_recipe("zen-coder-flash")
    return inspect_model(recipe, find_architecture(recipe.model), parse_gpus("H200")[0])


def footprint_of(sizes, gpus, *overrides, network=100):
    machine, ranks = parse_gpus(gpus)
    return Footprint(load_recipe("zen-coder-flash", overrides), sizes, machine, ranks, len(machine.gpus), network)


@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_the_frozen_base_stays_off_the_network_where_it_fits_a_node(glm, strategy):
    within = make_plan(footprint_of(glm, "16xH200", network=25), strategy, LOAD, None)
    across = footprint_of(glm, "16xH200", "execution.shard_within_node=false", network=25)
    slow, fast = (make_plan(replace(across, network_gbit=gbit), strategy, LOAD, None) for gbit in (25, 3200))

    assert within.shards_within_node and within.limited_by == fast.limited_by == "arithmetic"
    assert within.memory_gib["frozen_weights"] > slow.memory_gib["frozen_weights"]
    assert slow.limited_by == "network" and slow.traffic_gib["between_nodes"] > 50 * within.traffic_gib["between_nodes"]
    assert slow.hours[0] > within.hours[0] == fast.hours[0]


def test_weights_that_do_not_fit_a_node_are_sharded_over_all_of_them(glm):
    large = glm.model_copy(update={"parameters": 10**12, "frozen": 10**12})

    assert not choose_execution(footprint_of(large, "64xH200"), "zero3", 4096).shards_within_node


def test_one_node_sends_nothing_to_the_network(glm):
    plan = make_plan(footprint_of(glm, "8xH200", "execution.shard_within_node=true"), "zero3", LOAD, None)

    assert not plan.shards_within_node and plan.traffic_gib["between_nodes"] == 0 < plan.traffic_gib["within_node"]
