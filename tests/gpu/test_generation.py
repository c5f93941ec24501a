import copy
import json
from pathlib import Path

import pytest
import torch

from tests.support.finished import plainly_loaded
from tests.support.processes import trainer
from tests.support.runs import chats, column, manifest, metrics, tiny_recipe, write_jsonl
from trainer.generation.generate import Decoding, Request, generate
from trainer.model.miniature.build import miniature_folder

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5_moe"])
def test_the_sampler_draws_what_it_does_on_a_cpu(family, device, record_property):
    model = plainly_loaded(miniature_folder(family))
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and ".layers." in name:
            parameter.mul_(8)
    requests = [Request([*range(20, 50), *range(90, 91 + n % 5)], 3 + n, key=(n,)) for n in range(12)]
    decoding = Decoding(stops=[], temperature=1.0, top_p=0.9)
    wanted, same = generate(model, requests, decoding), {}
    for dtype in (torch.float32, torch.bfloat16):
        found = generate(copy.deepcopy(model).to(device, dtype), requests, decoding, batch_size=5)
        same[str(dtype)] = sum(one == other for one, other in zip(found, wanted, strict=True))
    record_property("same_of_12", same)
    assert same["torch.float32"] >= 11 and same["torch.bfloat16"] >= 3  # rounding flips near ties


def test_metrics_in_training_and_predict_give_the_same_replies(device, record_property):
    evaluation = {"metrics": ["exact_match"], "max_new_tokens": 4, "best": "eval_loss"}
    recipe = tiny_recipe(model={"add_tokens": ["<sql>"]}, evaluation=evaluation, output={"eval_every": 3})
    trainer("train", recipe).ok()
    assert len(column("run", "eval_exact_match")) == 3
    data = write_jsonl("new.jsonl", chats(3, start=100))
    trainer("predict", "run", "--data", data, "--output", "out.jsonl", "--max-new-tokens", 4).ok()
    [line] = [line for line in metrics() if "samples" in line and line["step"] == manifest("run/final")["steps"]]
    replies = [json.loads(text)["reply"] for text in Path("out.jsonl").read_text().splitlines()]
    record_property("replies", [replies, [sample["reply"] for sample in line["samples"]]])
    assert sum(sample["reply"] == reply for sample, reply in zip(line["samples"], replies, strict=True)) >= 2
