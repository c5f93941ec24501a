"""Read the sizes that decide memory and cost off a model, which may be on the meta device."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from trainer.model import experts
from trainer.model.load import blocks, family_for
from trainer.plan.memory import Sizes


def measure(model: Any, parameters: int) -> Sizes:
    """`model` has its adapter; `parameters` is the count from before that."""
    config, family = model.config.get_text_config(), family_for(model.config)
    layers = blocks(model)
    top_k = getattr(config, "num_experts_per_tok", 1) or 1
    active = widths = quantizable = 0
    for name, module in ((name, module) for layer in layers for name, module in layer.named_modules()):
        if isinstance(module, nn.Linear | Conv1D) and "lora_" not in name:
            active += module.weight.numel()
            widths += sum(module.weight.shape)
            quantizable += module.weight.numel()
        elif all(isinstance(getattr(module, weight, None), nn.Parameter) for weight in experts.WEIGHTS):
            for count, *shape in (getattr(module, weight).shape for weight in experts.WEIGHTS):
                active += top_k * shape[0] * shape[1]
                widths += top_k * sum(shape)
                quantizable += count * shape[0] * shape[1] if family is not None else 0
    hidden = model.get_input_embeddings().weight.shape[1]
    heads = getattr(config, "num_attention_heads", 1) or 1
    size = getattr(config, "v_head_dim", None) or getattr(config, "head_dim", None) or hidden // heads
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return Sizes(
        parameters=parameters,
        frozen=sum(parameter.numel() for parameter in model.parameters()) - trainable,
        trainable=trainable,
        quantizable=quantizable,
        layers=max(1, len(layers)),
        hidden=hidden,
        active=active,
        widths=widths,
        attention_width=heads * size,
    )
