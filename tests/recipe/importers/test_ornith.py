import re
from pathlib import Path

import pytest

from tests.support.ornith import ORNITH_YAML
from trainer.errors import UnfitError
from trainer.recipe.load import load_recipe


def load(content=ORNITH_YAML, *overrides):
    Path("ornith.yaml").write_text(content)
    return load_recipe("ornith.yaml", overrides)


def test_every_key_of_the_ornith_layout_arrives():
    recipe = load().model_dump()
    expected = {
        "model": {"name": "ornith-ai/Ornith-1.0-35B"},
        "adapter": {"rank": 8, "alpha": 24, "dropout": 0.1, "targets": ["q_proj", "k_proj", "v_proj", "o_proj"]},
        "data": {"train": "training/data/train.jsonl", "eval": "training/data/test.jsonl"},
        "training": {"epochs": 2, "batch_size_per_rank": 6, "learning_rate": 5e-5, "schedule": "linear"}
        | {"weight_decay": 0.02, "warmup": 0.1},
        "execution": {
            "strategy": "auto",  # the ZeRO settings decide, and not the built-in recipe's fsdp
            "deepspeed_config": {
                "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8},
                "gradient_accumulation_steps": "auto",
            },
        },
        "output": {"dir": "out/adapter", "log_every": 5, "eval_every": 50, "save_every": 70, "keep": 4},
    }
    assert {name: {key: recipe[name][key] for key in keys} for name, keys in expected.items()} == expected


def test_what_the_file_leaves_out_comes_from_the_built_in_recipe():
    recipe, built_in = load("base_model: org/model\ntrain_params:\n"), load_recipe("ornith-35b-lora")
    assert (recipe.adapter, recipe.training, recipe.execution) == (
        built_in.adapter,
        built_in.training,
        built_in.execution,
    )


def test_its_choices_keep_their_meaning():
    assert load(ORNITH_YAML.replace("strategy: steps", "strategy: no")).data.eval is None
    assert load(ORNITH_YAML.replace("strategy: steps", "strategy: epoch")).output.eval_every == "epoch"
    for name, warmup in (("constant", 0), ("constant_with_warmup", 0.1)):
        training = load(ORNITH_YAML.replace("linear", name)).training
        assert (training.schedule, training.warmup) == ("constant", warmup)


def test_overrides_apply_to_it():
    recipe = load(ORNITH_YAML, "training.batch_size=10", "data.train=a.jsonl", "execution.strategy=ddp")
    assert (recipe.training.batch_size, recipe.training.batch_size_per_rank) == (10, None)
    assert (recipe.data.eval, recipe.execution.deepspeed_config) == (None, None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lora_alpha", "lora_alfa", 'ornith.yaml:3: unknown key "lora_alfa". Did you mean "lora_alpha"?'),
        ("lora_alpha", "fp16", 'ornith.yaml:3: unknown key "fp16". With base_model, the keys are'),
        ("CAUSAL_LM", "SEQ_CLS", "ornith.yaml:6: lora_task_type is 'SEQ_CLS'; expected CAUSAL_LM."),
        ("batch_size: 2", "batch_size: auto", "ornith.yaml:15: train_params.per_device_train_batch_size is 'auto'"),
        ("5e-5", "fast", "ornith.yaml:17: training.learning_rate is 'fast'"),
    ],
)
def test_a_fault_is_named_with_its_line(old, new, message):
    with pytest.raises(UnfitError, match=re.escape(message)):
        load(ORNITH_YAML.replace(old, new))
