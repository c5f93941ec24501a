import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

from tests.cluster.jobs import by_kind, pod_spec
from tests.support import faults
from tests.support.commands import command
from tests.support.peer_configs import LORA, assert_values, axolotl, llama_factory
from tests.support.processes import trainer
from tests.support.runs import chats, column, manifest, write_jsonl
from trainer.errors import UnfitError
from trainer.recipe.importers.axolotl import keys as axolotl_keys
from trainer.recipe.importers.llama_factory import keys as llama_factory_keys
from trainer.recipe.importers.translation import Table
from trainer.recipe.load import load_recipe

SPECIAL = re.compile(r"use_(galore|apollo|badam|adam_mini|llama_pro|\w+_loss)|pissa_init|loraplus_lr_ratio|mixture_of")


def test_no_key_is_in_two_places_of_a_table():
    for table in (
        t for keys in (axolotl_keys, llama_factory_keys) for t in vars(keys).values() if isinstance(t, Table)
    ):
        names = Counter(" ".join([table.translated, *table.no_effect.values(), *table.refused]).split())
        assert [name for name, count in names.items() if count > 1] == []
        assert table.harmless.keys() <= set(" ".join(table.refused).split())


def test_the_written_recipe_is_the_same_run_and_has_the_notes_as_comments():
    file = axolotl(datasets=[{"path": "org/set", "type": "alpaca:phi", "split": "train[:5%]"}], fp16=True, **LORA)
    code, _, said = command("import", file, "--output", "ours/mine.yaml")
    written = Path("ours/mine.yaml").read_text()
    assert code == 0 and load_recipe("ours/mine.yaml") == load_recipe(file)
    assert "#   fp16: there is no fp16 here" in written and "fp16: there is no fp16 here" in said
    assert command("import", file)[1] == written
    assert command("import", file, "--output", "ours/mine.yaml")[0] == command("import", "ours/mine.yaml")[0] == 2


def test_overrides_take_our_keys_and_theirs():
    file = llama_factory(use_galore=True)
    overrides = ["use_galore=false", "lora_rank=4", "training.epochs=5"]
    assert_values(file, {"adapter.alpha": 8, "training.epochs": 5}, *overrides)
    Path("mine.yaml").write_text(f"extends: {file}\ntraining: {{batch_size: 3}}\n")
    assert_values("mine.yaml", {"training.batch_size": 3, "training.batch_size_per_rank": None}, *overrides)
    with pytest.raises(UnfitError, match='unknown key "lora_rank"'):
        load_recipe("quickstart", ["lora_rank=4"])


def test_a_job_gets_the_recipe_and_none_of_their_keys():
    file = axolotl(datasets=[{"path": "org/set", "type": "chat_template"}], chat_template="phi_3", tf32=True)
    code, rendered, said = command("k8s", "render", file, "num_epochs=2", "training.seed=1")
    assert code == 0 and "kernels: tf32" in said
    objects = by_kind(rendered)
    Path("shipped.yaml").write_text(objects["ConfigMap"]["data"]["recipe.yaml"])
    assert load_recipe("shipped.yaml") == load_recipe(file, ["training.epochs=2", "training.seed=1"])
    words = str(pod_spec(objects)["containers"][0])
    assert "training.seed=1" in words and "num_epochs" not in words


def test_check_says_what_differs_and_which_targets_the_model_lacks():
    write_jsonl("rows.jsonl", chats(4))
    keys = LORA | {"lora_target_linear": False, "lora_target_modules": ["q_proj", "w1"], "group_by_length": True}
    code, _, said = command("check", axolotl(**keys))
    assert code == 0 and "group_by_length: a step's examples" in said and "this model has no w1" in said
    assert command("check", "theirs.yml", "adapter.missing_targets=error")[0] == 2
    assert command("check", "theirs.yml", "lora_target_modules=[w1]")[0] == 2


def test_most_of_axolotls_examples_load_and_the_others_name_a_key_of_theirs(shared):
    files, refused = sorted((shared / "peer-configs/axolotl").glob("*.y*ml")), []
    for file in files:
        try:
            recipe, theirs = load_recipe(str(file)), yaml.safe_load(file.read_text())
            assert recipe.training.learning_rate == float(theirs["learning_rate"])
            assert (recipe.adapter.type == "none") == (not theirs.get("adapter"))
        except UnfitError as error:
            refused.append(file.name)
            named = re.findall(r"(?m)^\S+:\d+: (\w+)[.:]", str(error))
            assert named and set(named) <= yaml.safe_load(file.read_text()).keys() and "unknown key" not in str(error)
    assert len(files) > 80 and len(refused) <= 0.3 * len(files), refused


def test_llama_factorys_examples_load_unless_their_method_is_special(shared):
    files = sorted((shared / "peer-configs/llama-factory").glob("*.yaml"))
    assert len(files) > 15
    for file in files:
        theirs = yaml.safe_load(file.read_text())
        special = ["finetuning_type"] if theirs["finetuning_type"] == "oft" else list(filter(SPECIAL.match, theirs))
        code, _, said = command("show", str(file))
        assert code == (2 if special else 0), said
        assert all(f": {key}: " in said for key in special)


GRPO_CODE = """
def asking(cfg, *args, **kwargs):
    def transform(row, tokenizer=None):
        return {"prompt": [{"role": "user", "content": "WORD " + row["question"]}], "answer": row["answer"][-1]}

    return transform, {"remove_columns": ["question"]}


def long(completions, answer, **columns):
    assert set(answer) <= set("0123") and "question" not in columns
    return [len(completion[0]["content"]) for completion in completions]
"""


def grpo_config():
    Path("mine.py").write_text(GRPO_CODE)
    write_jsonl("rows.jsonl", [{"question": f"{n} + 0?", "answer": f"#### {n}", "context": "Unused"} for n in range(4)])
    trl = {"num_generations": 2, "max_completion_length": 8, "reward_funcs": ["mine.long"]}
    datasets = [{"path": "rows.jsonl", "type": "mine.asking"}]
    return axolotl(rl="grpo", trl=trl, datasets=datasets, micro_batch_size=4, output_dir="run", **LORA)


def test_a_transform_makes_the_prompts_and_a_change_to_it_is_not_served_from_the_cache():
    file = grpo_config()
    for word in ("Solve", "Answer"):
        Path("mine.py").write_text(GRPO_CODE.replace("WORD", word))
        code, shown, _ = command("preview", file)
        assert code == 0 and f"{word} 0 + 0?" in shown and "Unused" not in shown
    Path("mine.py").write_text(GRPO_CODE.replace('row["question"]', 'row["problem"]'))
    code, _, said = command("preview", file)
    assert code == 2 and re.search(r"data.transform: .*mine.py:4.*KeyError", said)


def test_a_job_carries_the_transform_and_the_rewards():
    objects = by_kind(command("k8s", "render", grpo_config(), "data.train=org/set")[1])
    (name,) = objects["ConfigMap"]["data"].keys() - {"recipe.yaml"}
    words = str(pod_spec(objects)["containers"][0])
    assert f"data.transform=/etc/recipe/{name}:asking" in words and f"{name}:long" in words


@pytest.mark.slow
def test_an_imported_grpo_config_trains_with_its_own_functions():
    ran = trainer("train", grpo_config())
    assert ran.code == 0, ran.err
    assert len(column("run", "reward/long")) == 2  # 4 prompts, and 2 of them in a step's 4 replies


@pytest.mark.slow
def test_an_imported_run_resumes_by_the_same_command():
    write_jsonl("rows.jsonl", [{"instruction": f"Count to {n}.", "output": "1 " * n} for n in range(1, 21)])
    keys = LORA | {"datasets": [{"path": "rows.jsonl", "type": "alpaca"}], "sample_packing": True, "sequence_len": 256}
    file = axolotl(**keys, max_steps=4, save_steps=2, val_set_size=2, optimizer="adamw_bnb_8bit", output_dir="run")
    Path("run/checkpoint-500").mkdir(parents=True)  # as Axolotl has left it
    whole = trainer("train", file, "output_dir=whole")
    assert whole.code == 0 and "What differs from Axolotl" in whole.err
    assert trainer("train", file, target=faults.signalled, env={"FAULT_STEP": "3"}).code == 143
    assert trainer("train", file).code == 0
    assert [start["step"] for start in manifest()["starts"]] in ([0, 2], [0, 3])
    assert column("run", "loss") == column("whole", "loss")


def test_llama_factorys_v1_layout_is_named_in_one_message():
    Path("v1.yaml").write_text("model: org/model\ntemplate: qwen3\ntrain_dataset: rows.yaml\ncutoff_len: 2048\n")
    code, _, said = command("show", "v1.yaml")
    assert code == 2 and "LLaMA-Factory's v1" in said and "unknown key" not in said
