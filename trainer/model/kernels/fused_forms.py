"""Try the fused forms of LoRA, of the experts' routing and of latent attention's keys against the plain ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.model import experts
from trainer.model.activations.dropout import Dropout
from trainer.model.adapters.lora import Lora, fused_lora
from trainer.model.attention.latent import expand_kv, latent_attentions, without_weights
from trainer.model.kernels.trial import Operation, random_inputs, trial_tokens, try_fused
from trainer.model.structure import fused_experts

_DROPOUT, _RANK, _COPIES, _EXPERTS = 0.1, 16, 4, 8


def use_fused_forms(
    model: Any,
    device: torch.device,
    dtype: torch.dtype,
    agreed: Callable[[bool], bool] = bool,
    backend: str = "inductor",
    at_least: float = 1.0,
) -> list[str]:
    """Use each fused form that gives the plain form's results, and return a line on each.

    Most keep less for the backward pass than the plain forms do, so only the compiled one must be faster too.
    """
    lines: list[str] = []
    module: Any
    modules: list[Any]
    width = model.get_input_embeddings().weight.shape[1]
    tokens = trial_tokens(width, device)

    def is_better(part: str, fused: Operation, plain: Operation, gain: float = 0, **shapes: tuple[int, ...]) -> bool:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            better, line = try_fused(part, fused, plain, random_inputs(device, dtype, **shapes), gain)
        lines.append(line)
        return agreed(better)

    layers = [module for module in model.modules() if isinstance(module, Lora) and module.fused]
    if layers:
        base = torch.nn.Linear(width, width, device=device, dtype=dtype).requires_grad_(False)
        fused, plain = partial(_lora, base, True), partial(_lora, base, False)
        if not is_better("LoRA", fused, plain, x=(tokens, width), A=(_RANK, width), B=(width, _RANK)):
            for layer in layers:
                layer.fused = False

    modules = list(fused_experts(model).values())
    if modules:
        chosen = torch.rand(tokens, _EXPERTS, device=device).topk(_COPIES).indices
        fused, plain = partial(_route, experts.Routing(chosen)), partial(_route, experts.PlainRouting(chosen))
        right = is_better("Expert routing", fused, plain, hidden=(tokens, width), weights=(tokens * _COPIES, 1))
        for module in modules:
            module.routing_class = experts.Routing if right else experts.PlainRouting

    modules = [module for module in modules if experts.has_plain_gate(module)]
    if modules:
        compiled = partial(_call_compiled, torch.compile(experts.weighted_activation, dynamic=True, backend=backend))
        fused, plain = partial(compiled, modules[0].act_fn), partial(experts.weighted_activation, modules[0].act_fn)
        compiles = is_better("Expert activations", fused, plain, at_least, rows=(tokens, 2 * width), weights=(tokens,))
        for module in modules:
            module.weighted_activation = compiled if compiles else experts.weighted_activation

    modules = latent_attentions(model)
    if modules:
        own = without_weights(modules[0])
        fused, plain = partial(_expand, expand_kv, own), partial(_expand, type(modules[0]).expand_kv, own)
        latent = (1, 1, tokens, _COPIES * (own.qk_nope_head_dim + own.v_head_dim))
        if is_better("Latent keys", fused, plain, latent=latent, rotary=(1, 1, tokens, own.qk_rope_head_dim)):
            for module in modules:
                module.expand_kv = partial(expand_kv, module)
    return lines


def _lora(base: torch.nn.Linear, fused: bool, x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    torch.manual_seed(0)  # the same mask for both forms
    if fused:
        return fused_lora(x, first, second, base, 0.01, _DROPOUT)
    return base(x) + (Dropout(_DROPOUT)(x) @ first.T * 0.01) @ second.T


def _route(routing: experts.Routing, hidden: Tensor, weights: Tensor) -> Tensor:
    return routing.combine(routing.dispatch(hidden) * weights)


def _expand(form: Any, attention: Any, latent: Tensor, rotary: Tensor) -> Tensor:
    return torch.cat(form(attention, latent, rotary), dim=-1)


def _call_compiled(compiled: Operation, act_fn: torch.nn.Module, gate_up: Tensor, weights: Tensor) -> Tensor:
    torch._dynamo.mark_static(gate_up, 1)  # or the kernel divides each index by the width
    # Given the module, it would break its graph at ZeRO-3's hooks, and be compiled again for each layer's.
    return compiled(act_fn.forward, gate_up, weights)
