"""A paged KV cache, and attention that reads it in place.

Shapes: T tokens, H query heads, K key and value heads, D head size, P pages of S tokens, and Q
queries of a page's sequence.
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
        self.query_heads: int = config.num_attention_heads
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

    def rows_of(self, cells: Tensor) -> Tensor:
        """[T * K]: where each head of each cell is, in a pool viewed as rows of D."""
        _, heads, size, _ = self.keys[0].shape
        head = torch.arange(heads, device=cells.device)
        return ((cells[:, None] // size * heads + head) * size + cells[:, None] % size).flatten()

    def write(self, layer: int, rows: Tensor, key: Tensor, value: Tensor) -> None:
        for pool, new in ((self.keys[layer], key), (self.values[layer], value)):
            pool.view(-1, pool.shape[-1]).index_copy_(0, rows, new.flatten(0, 1))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A batched matrix product with an fp32 result."""
    if left.is_cuda and right.dtype != torch.float32:
        return torch.bmm(left.to(right.dtype), right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


class PagedAttention:
    """One round's attention. Queries go to the pages, so the cache is read once and never copied.

    Each page is scored against the queries of its own sequence, and a softmax across pages joins
    the results. The cost follows the tokens in the cache, whatever the spread of lengths.

    Args:
        cache: Receives this round's keys and values before they are read.
        cells: [T], where each token is cached.
        queries: [P, Q], the tokens that read each page.
        visible: [P, Q], how many of the page's leading cells each of them sees.
    """

    def __init__(self, cache: PagedCache, cells: Tensor, queries: Tensor, visible: Tensor) -> None:
        self.cache, self.pages = cache, queries.shape[0]
        self.write_rows = cache.rows_of(cells)
        key_heads, heads = cache.keys[0].shape[1], cache.query_heads
        head = torch.arange(heads, device=cells.device).view(key_heads, 1, -1)
        rows = queries[:, None, :, None] * heads + head  # [P, K, Q, H / K]
        self.rows = rows.flatten()
        hidden = torch.arange(cache.page_tokens, device=cells.device) >= visible[..., None]
        bias = torch.where(hidden, -torch.inf, 0.0)[:, None, :, None]
        self.bias = bias.expand(*rows.shape, -1).reshape(-1, cache.page_tokens)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        self.cache.write(layer, self.write_rows, key, value)
        keys = self.cache.keys[layer][: self.pages].flatten(0, 1)
        values = self.cache.values[layer][: self.pages].flatten(0, 1)
        flat, rows, size = query.flatten(0, 1), self.rows, query.shape[-1]

        scores = _product(flat.index_select(0, rows).view(keys.shape[0], -1, size), keys.mT)
        scores = torch.add(self.bias, scores.view_as(self.bias), alpha=scale)
        peak = scores.new_full(flat.shape[:1], -1e30)
        peak.scatter_reduce_(0, rows, scores.amax(-1), "amax")
        weights = scores.sub_(peak.index_select(0, rows)[:, None]).exp_()
        # Padding tokens read no page; their total stays above 0.
        total = torch.full_like(peak, 1e-30).index_add_(0, rows, weights.sum(-1))
        partial = _product(weights.view(keys.shape[0], -1, keys.shape[1]), values)
        output = partial.new_zeros(flat.shape).index_add_(0, rows, partial.view(-1, size))
        return output.div_(total[:, None]).to(query.dtype).view(query.shape)
