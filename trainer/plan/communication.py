"""Count the bytes that ranks exchange in a step, within a node and between nodes, and the time that this takes.

Collectives are taken to run on a ring. Each of n ranks then sends (n − 1) / n of a tensor to gather or to
reduce-scatter it, and twice that to all-reduce it. A ring over several nodes leaves each of them once.
"""

from dataclasses import dataclass

from trainer.plan.gpus import link_bytes
from trainer.plan.memory import Choices, Footprint
from trainer.plan.strategies import sharding_of

_USABLE = 0.7  # of a link's nominal speed


@dataclass(frozen=True)
class Traffic:
    """The bytes of one step."""

    within_node: float  # that one rank sends
    between_nodes: float  # that one node sends

    def seconds(self, footprint: Footprint) -> tuple[float, float]:
        """Return the time on a node's own links, and that on the network."""
        gpus = footprint.machine.gpus
        link, network = link_bytes(gpus[0] if gpus else ""), footprint.network_gbit * 1e9 / 8
        return self.within_node / (_USABLE * link), self.between_nodes / (_USABLE * network)


def _sent(ranks: int) -> float:
    return (ranks - 1) / ranks


def traffic(footprint: Footprint, choices: Choices, micro_batches: float) -> Traffic:
    """Count a step in which each rank runs so many `micro_batches`, forward and backward."""
    sharding, trained = sharding_of(choices.strategy), 4 * footprint.sizes.trainable
    nodes, local = footprint.nodes, footprint.local_ranks
    if not sharding.weights:
        all_reduces = micro_batches if sharding.gradients else 1
        gathered = trained if sharding.optimizer else 0  # the updated weights
        return _on_one_ring(footprint, 2 * all_reduces * trained + gathered)

    weights = micro_batches * _gathered_weights(footprint)
    reduced_once = sharding.whole_adapter_gradients and footprint.recipe.adapter.type != "none"
    gradients = trained * (1 if reduced_once else micro_batches)
    if not choices.shards_within_node:
        return _on_one_ring(footprint, weights + gradients)
    if sharding.replicates_across_nodes:
        return Traffic((weights + gradients) * _sent(local), 2 * trained * _sent(nodes))
    across = _on_one_ring(footprint, gradients + trained)  # and the updated weights, once
    return Traffic(weights * _sent(local) + across.within_node, across.between_nodes)


def _gathered_weights(footprint: Footprint) -> float:
    """Count the bytes that one micro-batch gathers: in both of its passes, and in a reference's or a teacher's."""
    recipe, sizes = footprint.recipe, footprint.sizes
    own = footprint.frozen_bytes() + 4 * sizes.trainable
    if sizes.second:
        return 2 * own + sizes.second.parameters * footprint.value_bytes
    return 3 * own if recipe.objective.uses_reference and not recipe.caches_reference else 2 * own


def _on_one_ring(footprint: Footprint, size: float) -> Traffic:
    sent = size * _sent(footprint.ranks)
    return Traffic(sent if footprint.local_ranks > 1 else 0, sent if footprint.nodes > 1 else 0)
