"""LoRA on the routed experts of one full-size GLM-4.7-Flash layer, forward and backward, beside PEFT's."""

import copy
import time
from statistics import median

import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import Glm4MoeLiteConfig
from transformers.models.glm4_moe_lite.modeling_glm4_moe_lite import Glm4MoeLiteMoE

from benchmarks.common import hardware
from trainer.model import experts

RANK, ALPHA, REPEATS = 16, 32, 3


def layers():
    """Ours and PEFT's, on the same weights and the same adapter. Each has its own config."""
    with torch.device("meta"):
        ours = Glm4MoeLiteMoE(Glm4MoeLiteConfig(experts_implementation=experts.NAME))
    ours.to_empty(device="cpu").requires_grad_(False)
    for tensor in ours.state_dict().values():
        tensor.normal_(std=0.02)
    theirs = copy.deepcopy(ours, {id(parameter): parameter for parameter in ours.parameters()})
    names = [f"experts.{weight}" for weight in experts.WEIGHTS]
    inject_adapter_in_model(LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=[], target_parameters=names), theirs)
    experts.add_lora(ours.experts, RANK, ALPHA, dropout=0.0)
    for weight, wrapper in zip(experts.WEIGHTS, (theirs.experts.base_layer, theirs.experts), strict=True):
        for side in ("lora_A", "lora_B"):
            getattr(wrapper, side)["default"].weight.data = getattr(ours.experts, f"{weight}_{side}").data.normal_(
                std=0.02
            )
    return ours, theirs


def timed(layer, hidden):
    began = time.perf_counter()
    output = layer(hidden)
    gradient, *_ = torch.autograd.grad(
        output.square().sum(), [hidden, *(p for p in layer.parameters() if p.requires_grad)]
    )
    return time.perf_counter() - began, gradient


def main():
    torch.manual_seed(0)
    ours, theirs = layers()
    config = theirs.experts.get_base_layer().config
    # Of the others, "eager" makes a full-size gradient for each expert, and "batched_mm" copies weights for each token.
    config._experts_implementation = "grouped_mm"
    print(f"One GLM-4.7-Flash expert block, fp32, LoRA rank {RANK}, the median of {REPEATS}, {hardware()}.\n")
    print("| tokens | ours | PEFT | speed-up |\n" + "|---" * 4 + "|")
    for tokens in (1024, 4096):
        hidden = torch.randn(1, tokens, config.hidden_size, requires_grad=True)
        own, peers = ([timed(layer, hidden) for _ in range(REPEATS)] for layer in (ours, theirs))
        assert (own[0][1] - peers[0][1]).norm() < 1e-4 * own[0][1].norm(), "the gradients differ"
        mine, peer = (median(seconds for seconds, _ in runs) for runs in (own, peers))
        print(f"| {tokens:,} | {mine:.2f} s | {peer:.2f} s | {peer / mine:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
