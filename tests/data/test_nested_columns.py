import json

import pytest

from trainer.data.formats.normalize import normalize
from trainer.data.formats.prompts import to_prompt
from trainer.errors import RowError
from trainer.recipe.schema import Source

QUESTION = [{"role": "user", "content": "2 plus 9?"}]


@pytest.mark.parametrize(
    "reference",
    [
        {"reward_model": {"style": "rule", "ground_truth": "11"}},
        {"reward_model": json.dumps({"ground_truth": 11})},
        {"reward_model.ground_truth": "11"},
    ],
)
def test_verls_ground_truth_is_the_reference(reference):
    prompt = to_prompt(
        {"data_source": "sums", "prompt": QUESTION, "extra_info": {"index": 2}} | reference, Source(path=".")
    )
    assert (prompt.messages, prompt.answer["content"]) == (QUESTION, "11")


def test_a_dotted_name_reaches_into_objects_and_lists():
    row = {"task": {"Question": "2 plus 9?"}, "answers": {"text": ["11", "eleven"]}}
    for names in ({"columns": {"prompt": "task.question"}}, {"prompt_format": "{task.question}"}):
        source = Source(path=".", response_format="{answers.text.1}", **names)
        prompt = to_prompt(row, source)
        assert (prompt.messages, prompt.answer["content"]) == (QUESTION, "eleven")
    with pytest.raises(RowError, match=r'names "task\.query", and the row has the columns task, answers'):
        normalize(row, {"prompt": "task.query"}, False, print)


@pytest.mark.parametrize(("label", "is_good"), [(1, True), (-1, False), ("-1", False), (-1.0, False), ("+1", True)])
def test_a_label_may_be_one_or_minus_one(label, is_good):
    row = {"prompt": "2+2?", "completion": "4", "label": label}
    assert normalize(row, {}, False, print, needs_label=True).content.desirable is is_good
