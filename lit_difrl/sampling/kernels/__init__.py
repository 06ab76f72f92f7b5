"""Attention that reads the paged cache in place: a kernel for each device, and a plain form.

Shapes: N blocks of B tokens, H query heads, K key and value heads, D head size, and P pages of
S tokens, of which a sequence has at most W.
"""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_difrl.policy.fast_path import FastPath
from lit_difrl.sampling.kernels import cpu

KERNEL = FastPath("compiling the sampler's kernels")


@torch.library.custom_op("lit_difrl::paged_attention", mutates_args=())
def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    ends: Tensor,
    order: Tensor,
    scale: float,
) -> Tensor:
    """[N * B, H, D]. As an operator of its own, it is left whole by `torch.compile`.

    Args:
        query: [N * B, H, D].
        keys, values: [P, K, S, D].
        tables: [N, W], the pages of each block's sequence.
        ends: [N], how many of that sequence's tokens each block sees; at least 1.
        order: [N], the order in which to take the blocks. It changes only the speed.
    """
    inputs = (query.contiguous(), keys, values, tables, ends, order, scale)
    plain = partial(gathered_attention, query, keys, values, tables, ends, scale)
    if query.is_cuda:
        return KERNEL.run(lambda: _on_gpu(inputs), plain)
    if cpu.supports(keys):
        return KERNEL.run(lambda: cpu.attend(*inputs), plain)
    return plain()


@paged_attention.register_fake
def _shape_only(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape)


def _on_gpu(inputs: tuple) -> Tensor:
    try:
        from lit_difrl.sampling.kernels import gpu  # only CUDA builds of torch bring Triton

        return gpu.attend(*inputs)
    except RuntimeError:
        raise
    except Exception as error:  # Triton and the compilers under it raise many kinds
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


def gathered_attention(
    query: Tensor, keys: Tensor, values: Tensor, tables: Tensor, ends: Tensor, scale: float
) -> Tensor:
    """The same from a copy of each block's pages, on any device."""
    heads = keys.shape[1]
    key, value = (pool[tables].swapaxes(1, 2).flatten(2, 3) for pool in (keys, values))
    seen = (torch.arange(key.shape[2], device=ends.device) < ends[:, None])[:, None, None]
    # [N, K, B, H / K, D]: the queries of a block that share a key head make one matrix.
    grouped = query.unflatten(1, (heads, -1)).unflatten(0, (len(ends), -1)).swapaxes(1, 2)
    output = F.scaled_dot_product_attention(grouped.flatten(2, 3), key, value, seen, scale=scale)
    return output.reshape(grouped.shape).swapaxes(1, 2).reshape(query.shape).contiguous()
