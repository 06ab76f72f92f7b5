"""Weights in a library's packed form, which it would otherwise make again for every product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A library is told this many rows when it packs a weight. The result serves any number, but is
# slower for more.
TYPICAL_ROWS = 256

Product = Callable[[Tensor], Tensor]


def _mkl(weight: Tensor, bias: Tensor | None) -> Product:
    mkl = torch.ops.mkl
    packed = mkl._mkl_reorder_linear_weight(weight, TYPICAL_ROWS)
    shape = weight.new_full((), torch.nan).expand_as(weight)  # the operator reads only its shape
    return lambda x: mkl._mkl_linear.default(x, packed, shape, bias, x.shape[:-1].numel())


def _common_count(rows: int) -> int:
    """Rounded up to one of eight sizes in each doubling: oneDNN keeps 0.7 MB for every shape."""
    step = 1 << max(rows.bit_length() - 4, 0)
    return -(-rows // step) * step


def _onednn(weight: Tensor, bias: Tensor | None) -> Product:
    onednn = torch.ops.mkldnn
    packed = onednn._reorder_linear_weight(weight, TYPICAL_ROWS)

    def product(x: Tensor) -> Tensor:
        rows = x.shape[-2]
        extra = _common_count(rows) - rows
        padded = F.pad(x, (0, 0, 0, extra)) if extra else x
        return onednn._linear_pointwise.default(padded, packed, bias, "none", [], "")[..., :rows, :]

    return product


@cache
def _is_amd() -> bool:
    """MKL keeps its best code for Intel. Timing both would let a resumed run round differently."""
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()


def _joined(parts: list[Tensor]) -> Tensor:
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).detach()


def packed_product(layers: Sequence[nn.Linear]) -> Product:
    """The layers' outputs side by side, as one product."""
    weight = _joined([layer.weight for layer in layers])
    bias = None if layers[0].bias is None else _joined([layer.bias for layer in layers])
    return (_onednn if _is_amd() else _mkl)(weight, bias)
