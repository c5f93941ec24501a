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
from trainer.model.kernels.fused import Operation, speed_up, trial_tokens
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

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    def is_right(part: str, plain: Operation, fused: Operation, inputs: list[Tensor], at_least: float = 0) -> bool:
        try:
            gain = speed_up(plain, fused, inputs)
        except Exception as error:  # no compiler, an old GPU, a wrong result: all mean "take the plain form"
            cause = str(error).strip().partition("\n")[0][:160]
            lines.append(f"{part}: not fused ({type(error).__name__}: {cause})")
            return False
        lines.append(f"{part}: {'fused' if gain >= at_least else 'not fused'} ({gain:.1f}× as fast)")
        return gain >= at_least

    if layers := [module for module in model.modules() if isinstance(module, Lora) and module.fused]:
        base = torch.nn.Linear(width, width, device=device, dtype=dtype).requires_grad_(False)
        inputs = [random(tokens, width), random(_RANK, width), random(width, _RANK)]
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            right = is_right("LoRA", partial(_lora, base, False), partial(_lora, base, True), inputs)
        if not agreed(right):
            for layer in layers:
                layer.fused = False

    if modules := list(fused_experts(model).values()):
        chosen = torch.rand(tokens, _EXPERTS, device=device).topk(_COPIES).indices
        plain, fused = (partial(_route, routing(chosen)) for routing in (experts.PlainRouting, experts.Routing))
        right = agreed(is_right("Expert routing", plain, fused, [random(tokens, width), random(tokens * _COPIES, 1)]))
        for module in modules:
            module.routing_class = experts.Routing if right else experts.PlainRouting

    if modules := [module for module in modules if experts.has_plain_gate(module)]:
        compiled = partial(_at_one_width, torch.compile(experts.weighted_activation, dynamic=True, backend=backend))
        plain, fused = (partial(_activate, form, modules[0].act_fn) for form in (experts.weighted_activation, compiled))
        inputs = [random(tokens, width), random(tokens, 2 * width), random(tokens)]
        compiles = agreed(is_right("Expert activations", plain, fused, inputs, at_least))
        for module in modules:
            module.weighted_activation = compiled if compiles else experts.weighted_activation

    if modules := latent_attentions(model):
        own = without_weights(modules[0])
        plain, fused = (partial(_expand, form, own) for form in (type(modules[0]).expand_kv, expand_kv))
        inputs = [random(1, 1, tokens, _COPIES * (own.qk_nope_head_dim + own.v_head_dim))]
        inputs.append(random(1, 1, tokens, own.qk_rope_head_dim))
        inputs.insert(0, random(1, _COPIES, tokens, own.qk_nope_head_dim + own.qk_rope_head_dim + own.v_head_dim))
        for module in modules if agreed(is_right("Latent keys", plain, fused, inputs)) else []:
            module.expand_kv = partial(expand_kv, module)
    return lines


def _lora(base: torch.nn.Linear, fused: bool, x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    torch.manual_seed(0)  # the same mask for both forms
    if fused:
        return fused_lora(x, first, second, base, 0.01, _DROPOUT)
    return base(x) + (Dropout(_DROPOUT)(x) @ first.T * 0.01) @ second.T


def _route(routing: experts.Routing, hidden: Tensor, weights: Tensor) -> Tensor:
    return routing.combine(routing.dispatch(hidden) * weights)


def _expand(form: Any, attention: Any, onto: Tensor, latent: Tensor, rotary: Tensor) -> Tensor:
    return onto + torch.cat(form(attention, latent, rotary), dim=-1)


def _at_one_width(compiled: Operation, act_fn: Operation, gate_up: Tensor, weights: Tensor) -> Tensor:
    torch._dynamo.mark_static(gate_up, 1)  # or the kernel divides each index by the width
    return compiled(act_fn, gate_up, weights)


def _activate(form: Operation, act_fn: Operation, onto: Tensor, gate_up: Tensor, weights: Tensor) -> Tensor:
    return onto + form(act_fn, gate_up, weights)
