"""Losses from plain transformers and PEFT, one example at a time with full logits, sharing no code with the engine."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.support.runs import column, manifest
from trainer.data.corpus import open_corpus
from trainer.model.loading.source import find_model
from trainer.model.patches import import_bitsandbytes_offline
from trainer.recipe.load import load_recipe
from trainer.workflows.preflight.check import prepare_data
from trainer.workflows.preflight.pins import Pins

import_bitsandbytes_offline()


def plain_model(folder, **options):
    declared = json.loads((Path(folder) / "config.json").read_text())["architectures"][0]
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    return getattr(transformers, declared).from_pretrained(folder, **options).eval()


def round_through_nf4(model, but=()):
    """Give a plain model the values that its 4-bit twin computes with."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, module in model.named_modules():
        weights = [module.weight] if isinstance(module, torch.nn.Linear) else []
        weights += [module.gate_up_proj, module.down_proj] if name.endswith(".experts") else []
        for weight in [] if name.endswith(("lm_head", *but)) or "vis" in name else weights:
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4"))
    return model


def round_through_int8(model):
    for name, module in model.named_modules():
        weights = [module.weight] if isinstance(module, torch.nn.Linear) else []
        weights += [module.gate_up_proj, module.down_proj] if name.endswith(".experts") else []
        for weight in [] if name.endswith("lm_head") or "vis" in name else weights:
            step = weight.data.abs().amax(-1, keepdim=True) / 127
            weight.data = (weight.data / step).round() * step
    return model


def token_log_probabilities(model, tokens):
    """Of every token but the first. In fp32, the sum over a real vocabulary would be off by 1e-5."""
    ids = torch.tensor(tokens.ids)
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return logits.double().log_softmax(-1).gather(-1, ids[1:, None]).squeeze(-1).float()


def answer_log_probabilities(model, tokens):
    return token_log_probabilities(model, tokens)[torch.tensor(tokens.trained[1:])]


def sft_loss(model, sequences):
    return -torch.cat([answer_log_probabilities(model, tokens) for tokens in sequences]).mean()


def orpo_loss(model, examples, beta):
    likelihood = -torch.cat([token_log_probabilities(model, chosen) for chosen, _ in examples]).mean()
    chances = torch.stack(
        [torch.stack([answer_log_probabilities(model, s).mean() for s in pair]) for pair in examples]
    ).exp()
    odds = chances / (1 - chances)
    return likelihood - beta * F.logsigmoid((odds[:, 0] / odds[:, 1]).log()).mean()


def dpo_loss(model, examples, beta):
    def margins():
        return torch.stack(
            [answer_log_probabilities(model, a).sum() - answer_log_probabilities(model, b).sum() for a, b in examples]
        )

    with model.disable_adapter():
        reference = margins()
    return -F.logsigmoid(beta * (margins() - reference)).mean()


def corpus_of(recipe):
    data = prepare_data(recipe, find_model(recipe.model), Pins())
    return open_corpus(recipe, data.train, data.held_out)


def reloaded(run):
    """final/ through plain PEFT or transformers, on the class that the base checkpoint declares."""
    from peft import PeftModel

    recipe = load_recipe(str(Path(run) / "recipe.yaml"))
    if recipe.adapter.type == "none":
        return plain_model(Path(run) / "final")
    base = plain_model(find_model(recipe.model).folder)
    if recipe.model.quantization == "nf4":
        round_through_nf4(base)
    if recipe.model.quantization == "int8":
        round_through_int8(base)
    return PeftModel.from_pretrained(base, Path(run) / "final").eval()


@torch.no_grad()
def assert_reloads_with_trained_loss(run):
    """The saved result gives the held-out loss that the run measured last, which is not the one that it began with."""
    recipe = load_recipe(str(Path(run) / "recipe.yaml"))
    held_out = corpus_of(recipe).held_out
    examples, model = [held_out[position] for position in range(len(held_out))], reloaded(run)
    if recipe.objective.type == "sft":
        loss = sft_loss(model, [tokens for example in examples for tokens in example])
    else:
        loss = {"orpo": orpo_loss, "dpo": dpo_loss}[recipe.objective.type](model, examples, recipe.objective.beta)
    before, *_, after = column(run, "eval_loss")
    assert manifest(run)["status"] == "finished"
    assert abs(after - before) > 2e-4 * before
    assert float(loss) == pytest.approx(after, rel=1e-5)
