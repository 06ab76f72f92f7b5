"""The attention rule, and its route into transformers' models.

A token attends to its own block, both ways, and to the finished blocks before it. Every forward
is one flat row of T tokens and brings its own `block_attention`, a callable that knows where
those blocks are: here for packed sequences, in `sampling` for the KV cache.

Shapes: T tokens, H query heads, K key and value heads, D head size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface

from lit_difrl.policy.tiles import AttendAnywhere, AttendOnCpu, Tile

IMPLEMENTATION = "lit_difrl"
TILE, CPU_TILE = 128, 64

BlockAttention = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""(layer, query [T, H, D], key [T, K, D], value [T, K, D], scale) -> [T, H, D]"""

Spans = NDArray[np.int64]
"""[T, N, 2]: token t attends to the tokens in any of its N half-open index ranges."""


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    block_attention: BlockAttention,
    **_: Any,
) -> tuple[Tensor, None]:
    # Under autocast the rotary embedding promotes queries and keys to fp32.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    layer: Any = module.layer_idx
    return block_attention(layer, query, key, value, scaling)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)


def in_spans(spans: Tensor, keys: Tensor) -> Tensor:
    """Whether `keys` [...] lie in `spans` [..., N, 2], broadcast."""
    keys = keys[..., None]
    return ((keys >= spans[..., 0]) & (keys < spans[..., 1])).any(-1)


def covered(spans: Spans) -> NDArray[np.int64]:
    """The sorted indices inside any of the spans, in time linear in their number."""
    ranges = spans.reshape(-1, 2)
    ranges = ranges[np.argsort(ranges[:, 0])]
    reach = np.maximum.accumulate(ranges[:, 1])
    starts = np.maximum(ranges[:, 0], np.concatenate([[0], reach[:-1]]))
    sizes = np.maximum(reach - starts, 0)
    return np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())


class TiledAttention:
    """Attention over a packed row, a tile of queries at a time, on any device.

    A tile reads only the keys that its queries can see, so a row costs the sum of its sequences'
    costs, and a state does not pay for the states outside its tile.
    """

    def __init__(self, spans: Spans, device: torch.device, tile: int = TILE) -> None:
        self.tiles = []
        on_device = torch.from_numpy(spans).to(device)
        for start in range(0, len(spans), tile):
            queries = slice(start, start + tile)
            keys = torch.from_numpy(covered(spans[queries])).to(device)
            self.tiles.append(Tile(queries, keys, in_spans(on_device[queries, None], keys)))

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        function = AttendOnCpu if query.is_cpu else AttendAnywhere
        return function.apply(query, key, value, scale, self.tiles)
