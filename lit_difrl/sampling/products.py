"""The matrix products of a round, in the form that is fastest on each device.

On a CPU, MKL rearranges a weight for every product, which takes a large share of the time when the
tokens are as few as a round has. The weights do not change during a rollout, so it is done once.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor, nn

from lit_difrl.policy.vocabulary import EXCLUDED, logits_without

# MKL is told this many rows when it packs a weight. The result serves any number.
TYPICAL_ROWS = 128
# The packed weights are a second copy, which may take this share of the free memory.
MEMORY_SHARE = 0.25


def _runs_on_mkl(weight: Tensor) -> bool:
    usable = hasattr(torch.ops.mkl, "_mkl_linear") and torch.backends.mkldnn.is_available()
    return usable and weight.is_cpu and weight.dtype == torch.float32


def batched_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` with an fp32 result."""
    if left.is_cuda and right.dtype != torch.float32:
        return torch.bmm(left.to(right.dtype), right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


class _PackedLinear:
    def __init__(self, layer: nn.Linear) -> None:
        self.weight, self.bias = layer.weight.detach(), layer.bias
        self.packed = torch.ops.mkl._mkl_reorder_linear_weight(self.weight, TYPICAL_ROWS)

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.shape[:-1].numel()
        return torch.ops.mkl._mkl_linear.default(inputs, self.packed, self.weight, self.bias, rows)


class Products:
    """A body's stock linear layers and a head, for as long as their weights stay the same."""

    def __init__(self, body: nn.Module, head: nn.Linear) -> None:
        self.head = head
        stock = [x for x in body.modules() if type(x) is nn.Linear and "forward" not in vars(x)]
        layers = [layer for layer in (*stock, head) if _runs_on_mkl(layer.weight)]
        size = sum(layer.weight.nbytes for layer in layers)
        if size > MEMORY_SHARE * psutil.virtual_memory().available:
            layers = []
        self.layers = {layer: _PackedLinear(layer) for layer in layers}
        self.packed_head = self.layers.pop(head, None)

    @contextmanager
    def packed(self) -> Iterator[None]:
        """Run the body on the packed weights. It is left as it was found."""
        try:
            for layer, packed in self.layers.items():
                vars(layer)["forward"] = packed
            yield
        finally:
            for layer in self.layers:
                vars(layer).pop("forward", None)

    def logits(self, hidden: Tensor, mask_id: int) -> Tensor:
        """What `logits_without` gives."""
        if self.packed_head is None:
            return logits_without(hidden, self.head.weight, mask_id)
        logits = self.packed_head(hidden)
        logits[:, mask_id] = EXCLUDED
        return logits
