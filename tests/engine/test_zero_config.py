"""A ZeRO file says how to shard, and the recipe says everything that shapes the result."""

import pytest

from trainer.engine.strategies.zero_config import engine_config, users_config
from trainer.errors import UnfitError
from trainer.recipe.schema import Execution


def test_a_file_written_for_transformers_trainer_changes_neither_clipping_nor_precision(capsys):
    zero = {"stage": 3, "offload_param": {"device": "cpu"}, "reduce_bucket_size": "auto"}
    theirs = {"zero_optimization": zero, "bf16": {"enabled": True}, "gradient_clipping": 5.0, "train_batch_size": 7}
    strategy, kept = users_config(Execution(deepspeed_config=theirs))
    config = engine_config(strategy, kept, max_grad_norm=None, gpu_memory=2**36)

    assert (
        strategy == "zero3_offload"
        and "bf16, gradient_clipping, train_batch_size are not used" in capsys.readouterr().err
    )
    assert config["gradient_clipping"] == 0 and not config.keys() & {"bf16", "train_batch_size"}
    assert config["zero_optimization"] == {"stage": 3, "offload_param": {"device": "cpu"}}


@pytest.mark.parametrize(
    ("zero", "strategy", "reason"),
    [
        ({"stage": 0}, "auto", "must be 1, 2 or 3"),
        ({"stage": 2}, "fsdp", "asks for zero2"),
        ({"stage": 3, "zero_quantized_gradients": True}, "auto", "would change the result"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(zero, strategy, reason):
    with pytest.raises(UnfitError, match=reason):
        users_config(Execution(strategy=strategy, deepspeed_config={"zero_optimization": zero}))


def test_the_shipped_buffers_shrink_on_a_smaller_gpu():
    large, small = (engine_config("zero3", None, 1.0, gib * 2**30)["zero_optimization"] for gib in (140, 24))

    assert large["stage3_max_live_parameters"] == 3_000_000_000
    assert small["stage3_max_live_parameters"] < 600_000_000 and small["stage"] == 3
