"""Attention that reads the KV cache in place.

Shapes: N blocks of B tokens, H query heads, K key and value heads, D head size, and P readings
of a page of S tokens, each by Q blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lit_difrl.sampling.cache import PagedCache
from lit_difrl.sampling.products import batched_product


class PagedAttention:
    """One round's attention. Queries go to the pages, so a sequence's keys are never gathered.

    Each page is scored against the queries of its own sequence, and a softmax across pages joins
    the results. The cost follows the tokens in the cache, whatever the spread of lengths.

    Args:
        cache: Receives this round's keys and values before they are read.
        cells: [N, B], where each token is cached.
        readers: [P, Q], the blocks that read each of the cache's first pages, and then `again`.
        visible: [P, Q], how many of the page's leading cells each of them sees.
        again: The pages that are read a second time, from a copy.
    """

    def __init__(
        self,
        cache: PagedCache,
        cells: Tensor,
        readers: Tensor,
        visible: Tensor,
        again: Tensor | None = None,
    ) -> None:
        self.cache, self.again, self.block_size = cache, again, cells.shape[1]
        self.pages = readers.shape[0] - (0 if again is None else again.shape[0])
        self.cells = cache.split(cells.flatten())
        heads, size = cache.keys[0].shape[1:3]
        head = torch.arange(heads, device=cells.device)[:, None]
        self.rows = (readers[:, None] * heads + head).flatten()  # [P * K * Q]
        hidden = torch.arange(size, device=cells.device) >= visible[..., None]
        bias = torch.where(hidden, -torch.inf, 0.0)[:, None].expand(-1, heads, -1, -1)
        self.bias = bias.reshape(-1, 1, size)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        self.cache.write(layer, self.cells, key, value)
        rows, heads = self.rows, key.shape[1]
        # [N, K, B, H / K, D]: a row is all the queries of a block that share a key head.
        by_head = query.unflatten(1, (heads, -1)).unflatten(0, (-1, self.block_size)).swapaxes(1, 2)
        flat = by_head.flatten(0, 1).flatten(1, 2).contiguous()

        scores = self._by_page(flat.index_select(0, rows), self.cache.keys[layer], lambda x: x.mT)
        # In base 2, because a CPU's exp is slow at -inf.
        scores = torch.add(self.bias, scores, alpha=scale / math.log(2))
        peaks = scores.amax(-1)
        peak = peaks.new_full(flat.shape[:2], -1e30)
        peak.scatter_reduce_(0, rows[:, None].expand_as(peaks), peaks, "amax")
        weights = scores.sub_(peak.index_select(0, rows)[..., None]).exp2_()
        # Padding reads no page; its total stays above 0.
        total = torch.full_like(peak, 1e-30).index_add_(0, rows, weights.sum(-1))
        parts = self._by_page(weights, self.cache.values[layer], lambda x: x)
        output = parts.new_zeros(flat.shape).index_add_(0, rows, parts).div_(total[..., None])
        return output.to(query.dtype).view(by_head.shape).swapaxes(1, 2).reshape(query.shape)

    def _by_page(self, left: Tensor, pool: Tensor, turn: Callable[[Tensor], Tensor]) -> Tensor:
        """Each row of `left` [P * K * Q, B * H / K, ...] times its page of `pool`."""
        pages = turn(pool[: self.pages].flatten(0, 1))
        if self.again is None:
            product = batched_product(left.view(pages.shape[0], -1, left.shape[2]), pages)
            return product.view(*left.shape[:2], -1)
        copies = turn(pool.index_select(0, self.again).flatten(0, 1))
        first, second = left.split([len(pages), len(copies)])
        return torch.cat([batched_product(first, pages), batched_product(second, copies)])
