"""The dtype of the arithmetic, which autocast may make lower than that of the tensors at hand."""

import torch


def autocasts(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(tensor.device.type) if autocasts(tensor) else tensor.dtype


def exempt_from_autocast(module: torch.nn.Module) -> None:
    """For a module that casts to fp32 itself, which autocast would undo."""
    entered: list[torch.autocast] = []

    def enter(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        entered.append(torch.autocast("cuda" if inputs[0].is_cuda else "cpu", enabled=False))
        entered[-1].__enter__()

    def leave(*_: object) -> None:
        entered.pop().__exit__(None, None, None)

    module.register_forward_pre_hook(enter)
    module.register_forward_hook(leave, always_call=True)
