"""A reward's options name credentials, and never hold them."""

import pytest

from trainer.errors import UnfitError
from trainer.recipe import credentials
from trainer.recipe.new_runs import require_fit_for_new_run
from trainer.recipe.schema import Recipe
from trainer.run.differences import recipe_differences


def with_options(**options):
    objective = {"type": "grpo", "rewards": [{"name": "judge.py:grade", "options": options}]}
    rest = {"name": "r", "model": {"name": "m"}, "data": {"train": "t", "system": "${env:HOME}"}}
    return Recipe.model_validate(rest | {"objective": objective, "output": {"dir": "run"}})


@pytest.mark.parametrize(
    "options", [{"api_key": "sk-1"}, {"judge": {"apiKey": "sk-1"}}, {"headers": {"Authorization": "Bearer sk-1"}}]
)
def test_a_typed_in_credential_is_refused_and_the_advice_resumes_a_stored_run(options):
    stored = with_options(**options)
    with pytest.raises(UnfitError, match=r"\$\{env:") as refusal:
        require_fit_for_new_run(stored)

    mended = credentials.masked(stored)
    require_fit_for_new_run(mended)
    assert "sk-1" not in str(refusal.value) + mended.model_dump_json()
    assert recipe_differences(stored, mended) == []


def test_a_tokenizers_tokens_and_plain_keys_are_no_credentials():
    require_fit_for_new_run(with_options(stop_token="END", answer_token="<answer>", max_tokens=5, key="answer"))


def test_only_options_name_variables_and_only_their_call_gets_the_values(monkeypatch):
    recipe = with_options(headers={"Authorization": "Bearer ${env:JUDGE}"}, urls=["${env:JUDGE_URL}"])
    options = recipe.objective.scored_by[0].options
    assert credentials.variable_names(recipe) == ["JUDGE", "JUDGE_URL"]

    monkeypatch.setenv("JUDGE", r"a\1")
    with pytest.raises(UnfitError, match="JUDGE_URL"):
        credentials.expanded(options)
    monkeypatch.setenv("JUDGE_URL", "u")
    assert credentials.expanded(options) == {"headers": {"Authorization": r"Bearer a\1"}, "urls": ["u"]}
