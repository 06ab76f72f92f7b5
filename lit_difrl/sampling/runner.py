"""One forward of the model over the cache, and its logits, in each device's fastest form.

Shapes: N blocks of B rows, each block from one sequence; H hidden size; V vocabulary.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lit_difrl.policy import Policy
from lit_difrl.policy.fast_path import FastPath
from lit_difrl.policy.vocabulary import chunk_rows, exclude, logits_without
from lit_difrl.sampling.cache import PagedCache
from lit_difrl.sampling.fused import FusedModel
from lit_difrl.sampling.graphs import CudaGraphs
from lit_difrl.sampling.paged_attention import PagedAttention

COMPILE = FastPath("compiling the decode step")
CAPTURE = FastPath("capturing the decode step in a CUDA graph")
SMALLEST_BUCKET = 32  # rows

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Rows:
    """The input of one forward."""

    slots: Indices
    """[N]"""
    token_ids: Indices
    """[N, B]"""
    positions: Indices
    """[N, B]"""
    starts: Indices
    """[N]: a block's rows are cached one after another, from this place in its sequence."""
    counts: Indices
    """[N]: the rows beyond these are padding."""
    unseen: Indices
    """[N, B]: which of its block's rows each does not see, as `paged_attention` takes it."""
    depths: Indices | None = None
    """[N, B]: 0 for a clean row, and j for a drafter's j-th noisy row."""


def _bucket(count: int, smallest: int) -> int:
    """Round up to a bucket. Four for each power of two keep both shapes and padding few."""
    step = max(smallest, 1 << (count - 1).bit_length() >> 3)
    return -(-count // step) * step


class ModelRunner:
    """The model on one cache. With `static`, forwards are padded to the few shapes of graphs."""

    def __init__(
        self, policy: Policy, cache: PagedCache, fused: FusedModel | None, static: bool
    ) -> None:
        self.policy, self.cache, self.fused, self.static = policy, cache, fused, static

    def forward(self, rows: Rows) -> Tensor:
        """The hidden states [N, B, H], which are valid until the next forward."""
        cache, (count, size) = self.cache, rows.token_ids.shape
        blocks = _bucket(count, max(1, SMALLEST_BUCKET // size)) if self.static else count

        def padded(array: Indices, fill: int = 0) -> Tensor:
            if blocks > count:
                array = np.concatenate([array, np.full((blocks - count, *array.shape[1:]), fill)])
            return torch.from_numpy(array)

        real, ends = np.arange(size) < rows.counts[:, None], rows.starts + rows.counts
        cells = cache.locate(rows.slots[:, None], rows.starts[:, None] + np.arange(size) * real)
        width = None if self.static else cache.pages_for(int(ends.max()))
        # Longest first. A sequence's blocks are neighbours, and so fetch its pages only once.
        order = np.lexsort((rows.slots, -np.array(cache.held)[rows.slots]))
        inputs = [
            padded(rows.token_ids).flatten(),
            padded(rows.positions).flatten(),
            padded(np.where(real, cells, cache.spare_cell), cache.spare_cell).flatten(),
            padded(cache.table[rows.slots, :width]).contiguous(),
            padded(ends, 1),
            torch.from_numpy(np.concatenate([order, np.arange(count, blocks)])),
            padded(rows.unseen).flatten(),
            *([] if rows.depths is None else [padded(rows.depths).flatten()]),
        ]
        return self.run(inputs).unflatten(0, (blocks, size))[:count]

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.body(*map(self.on_device, inputs))

    def body(
        self,
        token_ids: Tensor,
        positions: Tensor,
        cells: Tensor,
        tables: Tensor,
        ends: Tensor,
        order: Tensor,
        unseen: Tensor,
        depths: Tensor | None = None,
    ) -> Tensor:
        """[N * B, H], from tensors alone and with no wait for the device."""
        reading = [tables, ends, order, unseen]
        if self.fused:
            return self.fused.body(self.cache, token_ids, positions, cells, reading, depths)
        attention = PagedAttention(self.cache, cells, *reading)
        return self.policy(token_ids, positions, attention, depths)

    def logits(self, hidden: Tensor, counts: Sequence[int]) -> Iterator[tuple[int, slice, Tensor]]:
        """The logits of [rows, H], whose rows are in consecutive groups of these sizes.

        It yields a group's number, some of its rows and their logits. All groups share each
        reading of the head's weight, and only a chunk of logits exists at a time.
        """
        weight, mask_id = self.policy.head.weight, self.policy.mask_id
        chunks = -(-len(hidden) // chunk_rows(weight))
        edges, start = np.cumsum([0, *counts]).tolist(), 0
        for chunk in hidden.chunk(chunks):
            if self.fused:
                logits = exclude(self.fused.logits(chunk), mask_id)
            else:
                logits = logits_without(chunk, weight, mask_id)
            for group in range(len(counts)):
                first, last = max(edges[group], start), min(edges[group + 1], start + len(chunk))
                if first < last:
                    yield group, slice(first, last), logits[first - start : last - start]
            start += len(chunk)

    def on_device(self, array: NDArray[Any] | Tensor) -> Tensor:
        return torch.as_tensor(array).to(self.cache.device, non_blocking=True)


@contextmanager
def _forwards_replaced(forwards: Mapping[Any, Callable[..., Tensor]]) -> Iterator[None]:
    """Run these modules another way. One that a library has wrapped is left as it is."""
    stock = [module for module in forwards if "forward" not in vars(module)]
    try:
        for module in stock:
            vars(module)["forward"] = forwards[module]
        yield
    finally:
        for module in stock:
            vars(module).pop("forward", None)


def _layer(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor, attention: Any) -> Tensor:
    forward = type(layer).forward
    return forward(layer, hidden, position_embeddings=(cos, sin), block_attention=attention)


@cache
def _compiled_layer() -> Callable[..., Tensor]:
    return torch.compile(_layer, fullgraph=True)


def _run_compiled(
    policy: Policy,
    index: int,
    hidden: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    block_attention: PagedAttention,
    **_: Any,
) -> Tensor:
    layer: nn.Module = policy.model.model.layers[index]
    attention = block_attention.layers[index]
    for tensor in (hidden, *position_embeddings, attention.tables):
        torch._dynamo.maybe_mark_dynamic(tensor, 1)
    for tensor in vars(attention).values():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    if policy.drafter and policy.drafter.gate.noisy is not None:
        torch._dynamo.maybe_mark_dynamic(policy.drafter.gate.noisy, 0)
    inputs = layer, hidden, *position_embeddings, attention
    return COMPILE.run(lambda: _compiled_layer()(*inputs), lambda: _layer(*inputs))


class CompiledRunner(ModelRunner):
    """One layer is compiled, and serves every layer, batch size, cache size and rollout."""

    def body(self, *inputs: Tensor) -> Tensor:  # type: ignore[override]
        layers = enumerate(self.policy.model.model.layers)
        with (
            # Each dtype compiles variants for one block and for many, with noisy rows and without.
            torch._dynamo.config.patch(recompile_limit=32),
            _forwards_replaced({x: partial(_run_compiled, self.policy, i) for i, x in layers}),
        ):
            return super().body(*inputs)


class CapturedRunner(CompiledRunner):
    """The body is replayed from CUDA graphs.

    The head is not. It alone reads the decodings, and it is launched while the body still runs.
    """

    def __init__(self, policy: Policy, cache: PagedCache) -> None:
        super().__init__(policy, cache, None, static=True)
        self.graphs = CudaGraphs(cache.device)

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        return CAPTURE.run(
            lambda: self.graphs.run(self.body, inputs), lambda: ModelRunner.run(self, inputs)
        )
