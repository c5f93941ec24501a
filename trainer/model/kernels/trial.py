"""Check a kernel against a plain form of the same operation on the device, and time both. Every choice uses this."""

import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

Operation = Callable[..., Tensor]

_TIMED_RUNS = 10


def trial_tokens(width: int, device: torch.device) -> int:
    """Return enough tokens for a trial on a GPU to time its kernels, and not their launches."""
    return 2**26 // width if device.type == "cuda" else 256


def random_inputs(device: torch.device, dtype: torch.dtype, **shapes: Sequence[int]) -> dict[str, Tensor]:
    """Make a tensor of each shape, the same in every trial, without touching the global generator."""
    generator = torch.Generator(device).manual_seed(0)
    return {name: torch.randn(*shape, generator=generator, device=device).to(dtype) for name, shape in shapes.items()}


def fault_of(
    kernel: Operation, plain: Operation, inputs: Mapping[str, Tensor], tolerance: float = 0.02, in_fp32: bool = True
) -> str | None:
    """Say what is wrong with the kernel's output or one of its gradients, if anything is.

    `plain` gets the inputs `in_fp32`, or else as they are.
    """
    try:
        results = _both_passes(kernel, list(inputs.values()))
    except Exception as error:  # a missing package, an old GPU, a failed compilation: all mean "not this one"
        return first_line(error)
    expected = _both_passes(plain, [tensor.float() if in_fp32 else tensor for tensor in inputs.values()])
    names = ["output", *(f"gradient of {name}" for name in inputs)]
    for name, result, right in zip(names, results, expected, strict=True):
        difference = float((result.float() - right.float()).norm() / right.float().norm())
        if not difference < tolerance:
            return f"its {name} differs from the plain form's by {difference:.1%}"
    return None


@torch.enable_grad()
def _both_passes(operation: Operation, inputs: list[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    output = operation(*leaves)
    generator = torch.Generator(output.device).manual_seed(1)
    upstream = torch.randn(output.shape, generator=generator, device=output.device).to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]


@torch.enable_grad()
def seconds_of(operation: Operation, inputs: Sequence[Tensor], runs: int = 1) -> float:
    """Time the forward and the backward pass."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    float(leaves[-1].detach()[0].sum())  # waits for the device
    began = time.perf_counter()
    for _ in range(runs):
        output = operation(*leaves)
        gradients = torch.autograd.grad(output, leaves, output.detach())
    float(gradients[-1][0].sum())
    return time.perf_counter() - began


def try_fused(
    part: str, fused: Operation, plain: Operation, inputs: Mapping[str, Tensor], at_least: float
) -> tuple[bool, str]:
    """Return whether a fused form is right and `at_least` times as fast as the plain one, and a line that says so."""
    tensors = list(inputs.values())
    try:
        fault = fault_of(fused, plain, inputs, in_fp32=False)  # which also warms both up
        if fault is None:
            gain = seconds_of(plain, tensors, _TIMED_RUNS) / seconds_of(fused, tensors, _TIMED_RUNS)
            return gain >= at_least, f"{part}: {'fused' if gain >= at_least else 'not fused'} ({gain:.1f}× as fast)"
    except Exception as error:  # such as no room for the trial
        fault = first_line(error)
    return False, f"{part}: not fused ({fault})"


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:160]}"
