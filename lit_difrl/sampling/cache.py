"""A paged KV cache.

Shapes: T tokens, K key and value heads, D head size.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FREE = -1


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # NumPy's zeros take no memory until they are written.
    untouched = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(untouched).view(dtype).view(shape)


def head_shape(config: Any) -> tuple[int, int]:
    """K and D of a transformers config."""
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_key_value_heads, size


class PagedCache:
    """Pages are handed out as sequences grow, and those in use are always the first `used`."""

    def __init__(
        self,
        config: Any,
        pages: int,
        page_tokens: int,
        slots: int,
        longest: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        heads, size = head_shape(config)
        # The page past the last takes the writes of padding tokens.
        shape = (pages + 1, heads, page_tokens, size)
        self.keys = [_zeros(shape, dtype, device) for _ in range(config.num_hidden_layers)]
        self.values = [_zeros(shape, dtype, device) for _ in range(config.num_hidden_layers)]
        self.pages, self.page_tokens, self.device = pages, page_tokens, device
        self.used = 0
        self.owner = np.full(pages + 1, FREE)
        self.place = np.zeros(pages + 1, np.int64)
        """A page's index within its sequence."""
        self.table = np.full((slots, self.pages_for(longest)), FREE)
        self.held = np.zeros(slots, np.int64)

    @property
    def free(self) -> int:
        return self.pages - self.used

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def reserve(self, slot: int, tokens: int) -> bool:
        """Let a slot hold this many tokens; False if the cache is too full."""
        places = np.arange(self.held[slot], self.pages_for(tokens))
        if len(places) > self.free:
            return False
        pages = self.used + np.arange(len(places))
        self.owner[pages], self.place[pages], self.table[slot, places] = slot, places, pages
        self.held[slot] += len(places)
        self.used += len(places)
        return True

    def release(self, slots: list[int]) -> None:
        """Free the slots' pages, and move the last pages in use into the holes."""
        freed = np.flatnonzero(np.isin(self.owner, slots))
        self.owner[freed], self.held[slots] = FREE, 0
        self.used -= len(freed)
        holes = freed[freed < self.used]
        if not len(holes):
            return
        moved = self.used + np.flatnonzero(self.owner[self.used :] != FREE)
        self.owner[holes], self.place[holes] = self.owner[moved], self.place[moved]
        self.owner[moved] = FREE
        self.table[self.owner[holes], self.place[holes]] = holes
        target, source = (torch.from_numpy(x).to(self.device) for x in (holes, moved))
        for pool in self.keys + self.values:
            pool.index_copy_(0, target, pool.index_select(0, source))

    def locate(self, slots: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The cells, counted through all pages, of the slots' positions."""
        size = self.page_tokens
        return self.table[slots, positions // size] * size + positions % size

    def split(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """The page of each cell, and its place there."""
        return cells // self.page_tokens, cells % self.page_tokens

    def write(self, layer: int, where: tuple[Tensor, Tensor], key: Tensor, value: Tensor) -> None:
        """Store keys and values [T, K, D] in cells that have been `split`."""
        pages, places = where
        # Not through a view: compiled, that would copy the whole cache in every round.
        self.keys[layer][pages, :, places] = key
        self.values[layer][pages, :, places] = value
