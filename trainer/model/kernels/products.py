"""Products with a frozen weight, by oneDNN where that is faster than torch's BLAS.

MKL does not use AVX-512 on AMD's processors, and so takes twice as long there in fp32. On Intel's it is the faster one.
None of these functions has a gradient.
"""

import torch
from torch import Tensor

_LEAST_ROWS, _LEAST_WEIGHTS = 8, 2**16  # below either, setting oneDNN up takes longer than it saves
_IS_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
_ONEDNN_IS_FASTER = torch.backends.cpu.get_cpu_capability() == "AVX512" and not _IS_INTEL


def suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    is_plain = rows.is_cpu and rows.dtype == weight.dtype == torch.float32
    return _ONEDNN_IS_FASTER and is_plain and len(rows) >= _LEAST_ROWS and weight.numel() >= _LEAST_WEIGHTS


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """Return `rows @ weight.T`."""
    if suits_onednn(rows, weight):
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return rows @ weight.T


def add_product(onto: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """Add `rows @ weight.T` to `onto`, in place."""
    return onto.add_(product(rows, weight)) if suits_onednn(rows, weight) else onto.addmm_(rows, weight.T)


def updated_product(rows: Tensor, weight: Tensor, narrow: Tensor, factor: Tensor) -> Tensor:
    """Return `rows @ weight.T + narrow @ factor`. The wide product adds onto the other, which oneDNN's cannot."""
    if suits_onednn(rows, weight):
        return product(rows, weight).addmm_(narrow, factor)
    return (narrow @ factor).addmm_(rows, weight.T)
