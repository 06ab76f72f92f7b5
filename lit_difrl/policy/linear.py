"""Products with a weight that takes no gradient.

torch gives a CPU's fp32 products to MKL, which runs at under half of oneDNN's rate on AMD's.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PREFER_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
_FEWEST_ROWS = 32  # below this, either library waits on memory


def bucket(count: int, splits: int, smallest: int = 1) -> int:
    """Round up to one of `splits` sizes for each power of two, to keep shapes and padding few."""
    step = max(1, smallest, (1 << (count - 1).bit_length()) // (2 * splits))
    return -(-count // step) * step


def _by_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _by_onednn(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _by_onednn(grad, ctx.saved_tensors[0].T), None, None


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if not _suits_onednn(inputs, weight, bias):
        return F.linear(inputs, weight, bias)
    # oneDNN never frees a shape's kernel, so rows are padded.
    count = inputs.shape[:-1].numel()
    padded = F.pad(inputs.flatten(0, -2), (0, 0, 0, bucket(count, 8) - count))
    return _OneDnnLinear.apply(padded, weight, bias)[:count].unflatten(0, inputs.shape[:-1])


def _suits_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_trained = any(x is not None and x.requires_grad for x in (weight, bias))
    return (
        _PREFER_ONEDNN
        and weight.is_cpu
        and weight.dtype == torch.float32
        and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
        and not (is_trained and torch.is_grad_enabled())
        and inputs.shape[:-1].numel() >= _FEWEST_ROWS
    )
