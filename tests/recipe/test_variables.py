from trainer.recipe.load import load_recipe
from trainer.recipe.variables import file_variables, value_variables


def test_a_recipe_that_uses_no_service_is_given_only_the_hubs_variables():
    recipe = load_recipe("quickstart", [])
    assert value_variables(recipe) == ["HF_TOKEN", "HF_ENDPOINT"] and not file_variables(recipe)


def test_each_service_and_each_option_of_a_reward_brings_its_variables():
    reward = "objective.rewards=[{name: 'judge.py:score', options: {api_key: '${env:JUDGE_KEY}'}}]"
    server = ["objective.sampler=vllm", "execution.vllm_url=http://127.0.0.1:8000"]
    stores = ["data.train=[s3://team/rows.jsonl]", "output.remote=gs://team/run", "output.trackers=[mlflow]"]
    recipe = load_recipe("quickstart-grpo", [reward, *server, *stores])
    expected = {"JUDGE_KEY", "VLLM_API_KEY", "MLFLOW_TRACKING_URI", "MLFLOW_TRACKING_PASSWORD", "AWS_ACCESS_KEY_ID"}
    assert expected <= set(value_variables(recipe)) and "WANDB_API_KEY" not in value_variables(recipe)
    assert {"GOOGLE_APPLICATION_CREDENTIALS", "AWS_SHARED_CREDENTIALS_FILE"} <= set(file_variables(recipe))
