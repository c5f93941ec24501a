import pytest

from tests.rewards.answers import TABLE
from trainer.recipe.rewards import BUILT_IN
from trainer.rewards import built_in
from trainer.rewards.built_in import Answer, Attempt


def score(name, answer, reference):
    return built_in.grade(name, [Attempt(answer, reference, answer.text, 1, "")], {})[0]


def calling(*calls):
    return Answer("", [{"name": name, "arguments": given} for name, given in calls])


@pytest.mark.parametrize("name", TABLE)
def test_answers_as_models_write_them_get_their_scores(name):
    scored = [
        (reply, gold, right, score(name, Answer(reply, []), Answer(gold, []))) for reply, gold, right in TABLE[name]
    ]

    assert [row for row in scored if row[3] != pytest.approx(row[2])] == []


def test_every_built_in_reward_has_its_function():
    assert all(callable(getattr(built_in, name, None)) for name in BUILT_IN)


@pytest.mark.parametrize(
    ("given", "scores"),
    [
        (calling(("b", {}), ("a", {"y": [1], "x": 5.0})), [1, 1, 1]),
        (calling(("a", {"x": "5", "y": [1]}), ("b", {})), [1, 1, 0]),
        (calling(("a", {"x": 5, "y": [True]}), ("b", {})), [1, 1, 0]),
        (calling(("a", {"x": 5, "y": [1]})), [1, 0, 0]),
        (Answer("a(5)", []), [0, 0, 0]),
    ],
)
def test_calls_match_in_any_order_but_not_in_another_type(given, scores):
    reference, names = (
        calling(("a", {"x": 5, "y": [1]}), ("b", {})),
        ("call_parses", "name_correct", "arguments_correct"),
    )

    assert [score(f"tool_{name}", given, reference) for name in names] == scores
