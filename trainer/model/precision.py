"""The dtype of the arithmetic, which autocast may make lower than that of the tensors at hand."""

import torch


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
