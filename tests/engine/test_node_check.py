"""The check of the cards, on two CPU ranks. tests/gpu runs it on a card."""

import pytest

from tests.support.processes import Process, free_port
from tests.support.starts import checking_nodes
from trainer.engine.distributed.node_check import Card, doubts
from trainer.launch.node import interface_towards


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("none", 0, "Checked 2 card(s): 10 to 10 TFLOP/s, all-reduce at"),
        ("slow", 0, "Warning: rank 1 of node second is slow: 5 TFLOP/s, and its peers reach 10"),
        ("memory", 200, "rank 1 of node second is failing: its memory"),
        ("products", 200, "rank 1 of node second is failing: it multiplies"),
        ("link", 200, "rank 1 of node second got a wrong sum"),
    ],
)
def test_the_first_rank_names_the_node_at_fault(fault, code, words):
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    ranks = [
        Process(fault, env=common | {"RANK": str(rank), "TRAINER_NODE": node}, target=checking_nodes)
        for rank, node in enumerate(["first", "second"])
    ]
    first, second = (rank.wait() for rank in ranks)
    assert (first.code, second.code) == (code, code) and words in first.err and "node first" not in first.err


def test_a_shared_card_is_named_and_cards_of_other_kinds_are_not_compared():
    fast, other = Card("a", "NVIDIA H200", 100, 100, 7e14), Card("b", "NVIDIA L40S", 100, 100, 2e14)
    assert doubts([fast, other]) == []
    (full,) = doubts([fast, Card("c", "NVIDIA H200", 1, 100)])
    (slow,) = doubts([Card("d", "NVIDIA H200", 100, 100, 1e14)])
    assert full.startswith("c has only") and slow.startswith("d is slow: 100 TFLOP/s, and its peak is 989")


def test_gloo_takes_the_interface_that_reaches_the_first_node():
    assert interface_towards("127.0.0.1") == "lo"
