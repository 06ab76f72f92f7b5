"""The matrix products of a round, in the form that is fastest on each device.

On a CPU, MKL is slow at `inputs @ weight.T` for as few tokens as a round has, since it rearranges
the weight for every product. For long responses that is done once, in a packed copy. Otherwise the
product runs with the weight first, `(weight @ inputs.T).T`, which is quicker on AMD's processors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from lit_difrl.policy.vocabulary import EXCLUDED, logits_without
from lit_difrl.sampling.fused_layer import FusedLayer, can_fuse
from lit_difrl.sampling.packed import packed_product

# Responses shorter than this do not repay the packing.
PACK_FROM_TOKENS = 32
# The packed copy may take this share of the free memory.
MEMORY_SHARE = 0.25
# So few words' logits are still in the processor's cache when they are transposed.
WORDS_AT_ONCE = 2048


@contextmanager
def forwards_replaced(forwards: Mapping[Any, Callable[..., Tensor]]) -> Iterator[None]:
    """Run these modules another way. One that a library has wrapped is left as it is."""
    stock = [module for module in forwards if "forward" not in vars(module)]
    try:
        for module in stock:
            vars(module)["forward"] = forwards[module]
        yield
    finally:
        for module in stock:
            vars(module).pop("forward", None)


def _runs_on_mkl(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkl.is_available()


def _weight_first(layer: nn.Linear, inputs: Tensor) -> Tensor:
    output = torch.mm(layer.weight, inputs[0].T).T[None]
    return output if layer.bias is None else output + layer.bias


def _words_first(head: nn.Linear, hidden: Tensor) -> Tensor:
    logits = hidden.new_empty(len(hidden), len(head.weight))
    for start in range(0, len(head.weight), WORDS_AT_ONCE):
        words = slice(start, start + WORDS_AT_ONCE)
        logits[:, words] = torch.mm(head.weight[words], hidden.T).T
    return logits


def _worth_packing(layers: list[nn.Linear], max_new_tokens: int) -> bool:
    size = sum(layer.weight.nbytes for layer in layers)
    return (
        bool(layers)
        and max_new_tokens >= PACK_FROM_TOKENS
        and hasattr(torch.ops.mkl, "_mkl_linear")
        and size <= MEMORY_SHARE * psutil.virtual_memory().available
    )


class Products:
    """A body's stock linear layers and a head, for as long as their weights stay the same."""

    def __init__(self, body: nn.Module, head: nn.Linear, max_new_tokens: int) -> None:
        self.head = head
        stock = [x for x in body.modules() if type(x) is nn.Linear]
        layers = [layer for layer in (*stock, head) if _runs_on_mkl(layer.weight)]
        self.layers: dict[nn.Module, Callable[..., Tensor]]
        if _worth_packing(layers, max_new_tokens):
            fused = list(filter(can_fuse, getattr(body, "layers", ())))
            inside = {part for layer in fused for part in layer.modules()}
            self.layers = {x: FusedLayer(x) for x in fused}
            self.layers |= {x: packed_product([x]) for x in layers if x not in inside}
        else:
            self.layers = {
                x: partial(_words_first if x is head else _weight_first, x) for x in layers
            }
        self.quick_head = self.layers.pop(head, None)

    def quicker(self) -> AbstractContextManager[None]:
        """Use the quicker forms on one row of tokens."""
        return forwards_replaced(self.layers)

    def logits(self, hidden: Tensor, mask_id: int) -> Tensor:
        """What `logits_without` gives."""
        if self.quick_head is None:
            return logits_without(hidden, self.head.weight, mask_id)
        logits = self.quick_head(hidden)
        logits[:, mask_id] = EXCLUDED
        return logits
