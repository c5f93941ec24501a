"""In bf16, gradients are still added up and reduced in fp32."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.processes import trainer
from tests.support.runs import chat, column, tiny_recipe


def first_moments(folder, strategy, ranks):
    """After one step, a tenth of its gradient. Every row is a micro-batch, so each term is the same on any ranks."""
    rows = [chat("weather", answer) for answer in ("clear", "Lima", "today")] * 8
    execution = {"strategy": strategy, "micro_batch_tokens": 1, "share_prefixes": False}
    training = {"max_steps": 1, "batch_size": 24, "max_grad_norm": 0}
    recipe = tiny_recipe(rows=rows, folder=folder, model={"dtype": "bf16"}, execution=execution, training=training)
    trainer("train", recipe, "data.eval=null", ranks=ranks).ok()
    stored = load_file(folder / "run/checkpoints/step-1/tensors-00000.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {torch.float32}
    return torch.cat([tensor.flatten() for name, tensor in sorted(stored.items()) if name.startswith("exp_avg/")])


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bf16")
    return first_moments(folder, "ddp", 1), column(folder / "run", "loss")


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3", "zero3_offload", "fsdp"])
def test_many_micro_batches_lose_no_digits(one_rank, tmp_path, strategy):
    (wanted, losses), got = one_rank, first_moments(tmp_path, strategy, 2)

    assert (wanted.bfloat16() - wanted).norm() > 1e-3 * wanted.norm()  # what one rounding to bf16 would cost
    assert (got - wanted).norm() < 1e-6 * wanted.norm()
    assert column("run", "loss") == pytest.approx(losses, rel=1e-6)
