"""Attention and its gradient, a tile of queries at a time. No tile's copy of its keys is kept.

Shapes: T tokens, H query heads, K key and value heads, D head size.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_difrl.policy.vocabulary import capped


@dataclass(frozen=True)
class Tile:
    """Consecutive queries, the keys that any of them sees, and the mask between the two."""

    queries: slice
    keys: Tensor
    mask: Tensor

    def rows(self, x: Tensor) -> Tensor:
        """This tile's part of [T, H, D], with heads first as torch's attention takes it."""
        return x[self.queries].transpose(0, 1)[None]

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        key, value = (x.index_select(0, self.keys).transpose(0, 1)[None] for x in (key, value))
        return self.rows(query), key, value

    def bias(self, dtype: torch.dtype) -> Tensor:
        return torch.where(self.mask, 0.0, -torch.inf).to(dtype)


def _tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def _summed(
    tiles: list[Tile], gradients: Iterable[Sequence[Tensor]], query: Tensor, key: Tensor
) -> tuple[Tensor | None, ...]:
    """What `backward` returns, from the gradients of each tile's inputs."""
    d_query = torch.empty_like(query)
    d_key, d_value = (key.new_zeros(key.shape, dtype=torch.float32) for _ in range(2))
    for tile, found in zip(tiles, gradients, strict=True):
        d_q, d_k, d_v = map(_tokens_first, found)
        d_query[tile.queries] = d_q
        d_key.index_add_(0, tile.keys, d_k.float())
        d_value.index_add_(0, tile.keys, d_v.float())
    return d_query, d_key.to(key.dtype), d_value.to(key.dtype), None, None


def attend_densely(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor, scale: float, cap: float | None
) -> Tensor:
    """torch's attention, with heads first, but for a soft cap, which that does not have."""
    if cap is None:
        return F.scaled_dot_product_attention(query, key, value, seen, scale=scale, enable_gqa=True)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        scores = capped(query.float() @ key.float().mT * scale, cap)
        return scores.masked_fill(~seen, -torch.inf).softmax(-1).to(value.dtype) @ value


class AttendAnywhere(torch.autograd.Function):
    """For any device. The backward pass runs each tile's forward again."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Any, tiles: list[Tile]
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scoring, ctx.tiles = scoring, tiles
        outputs = (attend_densely(*x.inputs(query, key, value), x.mask, *scoring) for x in tiles)
        return torch.cat([_tokens_first(output) for output in outputs])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value = (x.detach() for x in ctx.saved_tensors)

        def gradients(tile: Tile) -> Sequence[Tensor]:
            q, k, v = (x.requires_grad_() for x in tile.inputs(query, key, value))
            with torch.enable_grad():
                output = attend_densely(q, k, v, tile.mask, *ctx.scoring)
            return torch.autograd.grad(output, (q, k, v), tile.rows(grad))

        return _summed(ctx.tiles, map(gradients, ctx.tiles), query, key)


class AttendOnCpu(torch.autograd.Function):
    """Calls the kernels under torch's attention, to keep the softmax's sums for the backward."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, tiles: list[Tile]
    ) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        query, key, value = (x.contiguous() for x in (query, key, value))  # the kernel assumes it
        results = [
            kernel(*tile.inputs(query, key, value), attn_mask=tile.bias(key.dtype), scale=scale)
            for tile in tiles
        ]
        output = torch.cat([_tokens_first(part) for part, _ in results])
        ctx.save_for_backward(query, key, value, output, *(sums for _, sums in results))
        ctx.scale, ctx.tiles = scale, tiles
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        query, key, value, output, *all_sums = ctx.saved_tensors
        grad = grad.contiguous()
        gradients = (
            kernel(
                tile.rows(grad),
                *tile.inputs(query, key, value),
                tile.rows(output),
                sums,
                dropout_p=0.0,
                is_causal=False,
                attn_mask=tile.bias(key.dtype),
                scale=ctx.scale,
            )
            for tile, sums in zip(ctx.tiles, all_sums, strict=True)
        )
        return _summed(ctx.tiles, gradients, query, key)
