"""Weights in MKL's packed form, which it would otherwise make again for every product."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

# MKL is told this many rows when it packs a weight. The result serves any number, but is
# slower for more.
TYPICAL_ROWS = 256

Product = Callable[[Tensor], Tensor]


def _joined(parts: list[Tensor]) -> Tensor:
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).detach()


def packed_product(layers: Sequence[nn.Linear]) -> Product:
    """The layers' outputs side by side, as one product."""
    weight, mkl = _joined([layer.weight for layer in layers]), torch.ops.mkl
    bias = None if layers[0].bias is None else _joined([layer.bias for layer in layers])
    packed = mkl._mkl_reorder_linear_weight(weight, TYPICAL_ROWS)
    shape = weight.new_full((), torch.nan).expand_as(weight)  # the operator reads only its shape
    return lambda x: mkl._mkl_linear.default(x, packed, shape, bias, x.shape[:-1].numel())
