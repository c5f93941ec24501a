"""The dtype of the arithmetic, which autocast may make lower than that of the tensors at hand."""

import torch


def autocasts(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(tensor.device.type) if autocasts(tensor) else tensor.dtype
