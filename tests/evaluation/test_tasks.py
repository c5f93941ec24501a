"""`trainer eval --tasks`, with local tasks of lm-evaluation-harness."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests.evaluation.test_evaluate import sides
from tests.support.finished import taught_run
from tests.support.processes import trainer
from tests.support.runs import write_jsonl

CHOICES = ["rice", "eggs", "Lima"]
QUESTIONS = [{"question": word, "answer": at % 3} for at, word in enumerate(["tea", "and", "plus", "is", "in", "the"])]


def task(name, **keys):
    common = {"task": name, "dataset_path": "json", "test_split": "test"}
    files = {"data_files": {"test": write_jsonl(Path("questions.jsonl").absolute(), QUESTIONS)}}
    Path(f"{name}.yaml").write_text(json.dumps(common | {"dataset_kwargs": files} | keys))
    return f"{name}.yaml"


def test_a_local_task_scores_the_base_and_the_tuned_model_as_plain_transformers_does():
    run = taught_run()
    tokenizer = AutoTokenizer.from_pretrained(run / "final")
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "tea"}], add_generation_prompt=True, tokenize=False
    )
    choosing = task(
        "choose",
        output_type="multiple_choice",
        doc_to_text="{{question}}",
        doc_to_choice=CHOICES,
        doc_to_target="answer",
        metric_list=[{"metric": "acc"}],
    )
    writing = task(
        "write",
        output_type="generate_until",
        doc_to_text=asked,
        doc_to_target="{{'rice'}}",
        generation_kwargs={"until": ["<|im_end|>"], "max_gen_toks": 6},
        metric_list=[{"metric": "exact_match"}],
    )
    home = {"HF_HOME": str(Path("home").absolute()), "HF_DATASETS_CACHE": str(Path("home/datasets").absolute())}
    result = json.loads(trainer("eval", run, "--tasks", f"{choosing},{writing}", "--json", env=home).ok().out)

    def likelihood(model, question, choice):
        ids, start = torch.tensor(tokenizer.encode(f"{question} {choice}")), len(tokenizer.encode(question))
        return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[start - 1 :].sum()

    for side, model in sides(run).items():
        picks = [max(range(3), key=lambda at: likelihood(model, row["question"], CHOICES[at])) for row in QUESTIONS]
        right = [pick == row["answer"] for pick, row in zip(picks, QUESTIONS, strict=True)]
        assert result[side]["task/choose/acc"] == pytest.approx(sum(right) / 6)
    assert [result[side]["task/write/exact_match"] for side in ("base", "tuned")] == [0, 1]
    assert result["counts"] == {"task/choose/acc": 6, "task/write/exact_match": 6}
    assert result["intervals"]["task/write/exact_match"][0] > 0
