"""The attention rule, and its route into transformers' models.

A token attends to its own block, both ways, and to the finished blocks before it. Every forward
is one flat row of T tokens and brings its own `block_attention`, a callable that knows where
those blocks are: here for packed sequences, in `sampling` for the KV cache.

Shapes: T tokens, H query heads, K key and value heads, D head size.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

from lit_difrl.policy.tiles import AttendAnywhere, AttendOnCpu, Tile

IMPLEMENTATION = "lit_difrl"
TILE, CPU_TILE = 128, 64


@dataclass(frozen=True)
class AttentionRule:
    """How one layer attends."""

    scale: float
    window: int | None = None
    """A token at position p sees none at p - window or before, whatever block they are in."""
    cap: float | None = None
    """Scores become `cap * tanh(score / cap)`."""


BlockAttention = Callable[[int, Tensor, Tensor, Tensor, AttentionRule], Tensor]
"""(layer, query [T, H, D], key [T, K, D], value [T, K, D], rule) -> [T, H, D]"""

Indices = NDArray[np.int64]
Spans = Indices
"""[T, N, 2]: token t attends to the tokens in any of its N half-open index ranges."""


def _attend(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    block_attention: BlockAttention,
    **_: Any,
) -> tuple[Tensor, None]:
    # Under autocast the rotary embedding promotes queries and keys to fp32.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return block_attention(layer.layer_idx, query, key, value, layer.attention_rule)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)


def in_spans(spans: Tensor, keys: Tensor) -> Tensor:
    """Whether `keys` [...] lie in `spans` [..., N, 2], broadcast."""
    keys = keys[..., None]
    return ((keys >= spans[..., 0]) & (keys < spans[..., 1])).any(-1)


def windowed(spans: Spans, positions: Indices, window: int | None) -> Spans:
    """The spans less what a window hides. `positions` are the keys', which end with the queries'.

    Within a span, positions are consecutive.
    """
    if window is None:
        return spans
    starts, ends = spans[..., 0], spans[..., 1]
    earliest = positions[len(positions) - len(spans) :, None] - window + 1
    hidden = earliest - positions[starts.clip(max=len(positions) - 1)]
    return np.stack([(starts + hidden).clip(starts, ends), ends], axis=-1)


def covered(spans: Spans) -> Indices:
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

    def __init__(self, spans: Spans, device: torch.device, tile: int | None = None) -> None:
        self.tiles, tile = [], tile or (CPU_TILE if device.type == "cpu" else TILE)
        on_device = torch.from_numpy(spans).to(device)
        for start in range(0, len(spans), tile):
            queries = slice(start, start + tile)
            keys = torch.from_numpy(covered(spans[queries])).to(device)
            self.tiles.append(Tile(queries, keys, in_spans(on_device[queries, None], keys)))

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule
    ) -> Tensor:
        if query.is_cpu and rule.cap is None:
            return AttendOnCpu.apply(query, key, value, rule.scale, self.tiles)
        return AttendAnywhere.apply(query, key, value, (rule.scale, rule.cap), self.tiles)
