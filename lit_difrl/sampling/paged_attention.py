"""A round's attention in one layer: write the blocks' keys and values, then read the cache.

Shapes: N blocks of B tokens, and at most W pages in a sequence.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from lit_difrl.sampling.cache import PagedCache, write
from lit_difrl.sampling.kernels import paged_attention


@dataclass(frozen=True)
class LayerAttention:
    """It holds tensors alone, so one compiled layer serves every layer and every rollout."""

    keys: Tensor
    values: Tensor
    pages: Tensor
    places: Tensor
    tables: Tensor
    ends: Tensor
    order: Tensor
    unseen: Tensor

    def __call__(self, _: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        write(self.keys, self.pages, self.places, key)
        write(self.values, self.pages, self.places, value)
        return paged_attention(
            query, self.keys, self.values, self.tables, self.ends, self.order, self.unseen, scale
        )


class PagedAttention:
    """One round's attention. The cost follows the tokens cached, whatever the spread of lengths.

    Args:
        cache: Receives this round's keys and values before they are read.
        cells: [N, B], where each token is cached.
        reading: `tables`, `ends`, `order` and `unseen`, as `paged_attention` takes them.
    """

    def __init__(self, cache: PagedCache, cells: Tensor, *reading: Tensor) -> None:
        where = cache.split(cells.flatten())
        self.layers = [
            LayerAttention(keys, values, *where, *reading) for keys, values in cache.layers
        ]

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        return self.layers[layer](layer, query, key, value, scale)
