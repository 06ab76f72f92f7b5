"""One forward of the model over the cache, and its logits, in each device's fastest form.

Shapes: N blocks of B rows, each block from one sequence; H hidden size; V vocabulary.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_difrl.policy import Policy
from lit_difrl.policy.attention import Indices
from lit_difrl.policy.fast_path import FastPaths
from lit_difrl.policy.linear import bucket
from lit_difrl.policy.memory import is_out_of_memory, release_memory
from lit_difrl.policy.vocabulary import chunk_rows, exclude
from lit_difrl.sampling.cache import PagedCache
from lit_difrl.sampling.compiled import CompiledLayers
from lit_difrl.sampling.fused import FusedModel
from lit_difrl.sampling.graphs import CudaGraphs
from lit_difrl.sampling.guessing import Guess, guesses_from, score_candidates
from lit_difrl.sampling.paged_attention import PagedAttention

KERNEL, FUSED = "attention kernel", "fused layers"
COMPILE, GRAPHS = "compiled layers", "CUDA graphs"
SMALLEST_BUCKET = 32  # rows

Logits = Iterator[tuple[int, slice, Tensor]]


@dataclass(frozen=True)
class ForwardInput:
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
    ends: Indices | None = None
    """[N]: how many of its sequence's cells a block sees. None: up to its own last."""


@dataclass(frozen=True)
class Route:
    """The fast paths that forwards take. With none, they are plain PyTorch."""

    names: tuple[str, ...] = ()
    fused: FusedModel | None = None
    compiled: CompiledLayers | None = None
    paths: FastPaths | None = None
    """Hears of a path that fails later, which is then left out. None: the failure is raised."""

    def without(self, *names: str) -> Route:
        return replace(self, names=tuple(name for name in self.names if name not in names))


class ModelRunner:
    """The model on one cache. With `static`, forwards are padded to the few shapes of graphs."""

    def __init__(self, policy: Policy, cache: PagedCache, route: Route, static: bool = False):
        self.policy, self.cache = policy, cache
        self.route = route.without(*route.paths.failures) if route.paths else route
        self.static = static or COMPILE in route.names or GRAPHS in route.names

    @cached_property
    def graphs(self) -> CudaGraphs:
        return CudaGraphs(self.cache.device)

    def forward(self, rows: ForwardInput) -> Tensor:
        """The hidden states [N, B, H], which are valid until the next forward."""
        cache, (count, size) = self.cache, rows.token_ids.shape
        blocks = bucket(count, 4, SMALLEST_BUCKET // size) if self.static else count

        def padded(array: Indices, fill: int = 0, flat: bool = True) -> Tensor:
            if blocks > count:
                array = np.concatenate([array, np.full((blocks - count, *array.shape[1:]), fill)])
            return torch.from_numpy(array.ravel() if flat else np.ascontiguousarray(array))

        real = np.arange(size) < rows.counts[:, None]
        ends = rows.starts + rows.counts if rows.ends is None else rows.ends
        cells = cache.locate(rows.slots[:, None], rows.starts[:, None] + np.arange(size) * real)
        width = None if self.static else cache.pages_for(int(ends.max()))
        # Longest first. A sequence's blocks are neighbours, and so fetch its pages only once.
        order = np.lexsort((rows.slots, -np.array(cache.held)[rows.slots]))
        inputs = [
            padded(rows.token_ids),
            # Padding must not leave the context, where positions have no embedding.
            padded(np.minimum(rows.positions, ends[:, None] - 1)),
            padded(np.where(real, cells, cache.spare_cell), cache.spare_cell),
            padded(cache.table[rows.slots, :width], flat=False),
            padded(ends, 1),
            torch.from_numpy(np.concatenate([order, np.arange(count, blocks)])),
            padded(rows.unseen),
            *([] if rows.depths is None else [padded(rows.depths)]),
        ]
        return self.run(inputs).unflatten(0, (blocks, size))[:count]

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        """A path that passed its check can still fail on a new shape. Running twice is harmless."""
        route = self.route
        try:
            return self._run(route, inputs)
        except Exception as error:  # compilers raise many kinds
            if route.paths is None or (is_out_of_memory(error) and GRAPHS not in route.names):
                raise
            failure = error.with_traceback(None)  # whose frames would hold their memory
        vars(self).pop("graphs", None)
        release_memory()
        for name in [GRAPHS] if is_out_of_memory(failure) else reversed(route.names):
            hidden = None
            with suppress(Exception):
                hidden = self._run(route.without(name), inputs)
            if hidden is not None:
                route.paths.give_up(name, failure)
                self.route = route.without(name)
                return hidden
        raise failure

    def _run(self, route: Route, inputs: Sequence[Tensor]) -> Tensor:
        body = partial(self.body, route)
        if GRAPHS in route.names:
            return self.graphs.run(body, inputs)
        return body(*map(self.on_device, inputs))

    def body(
        self,
        route: Route,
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
        reading = [tables, ends, order, unseen, positions]
        if route.fused and FUSED in route.names:
            return route.fused.body(self.cache, token_ids, cells, reading, depths)
        attention = PagedAttention(self.cache, KERNEL in route.names, cells, *reading)
        compiled = route.compiled if COMPILE in route.names else None
        with compiled.installed() if compiled else nullcontext():
            return self.policy(token_ids, positions, attention, depths)

    def logits(self, hidden: Tensor, counts: Sequence[int]) -> Logits:
        """The logits of [rows, H], whose rows are in consecutive groups of these sizes.

        It yields a group's number, some of its rows and their logits. All groups share each
        reading of the head's weight, and only a chunk of logits exists at a time. The head is in no
        graph: it alone reads the decodings, and it is launched while the body still runs.
        """
        policy, fused = self.policy, self._fused
        chunks = -(-len(hidden) // chunk_rows(policy.head.weight))
        edges, start = np.cumsum([0, *counts]).tolist(), 0
        for chunk in hidden.chunk(chunks):
            logits = exclude(fused.logits(chunk), policy.mask_id) if fused else policy.logits(chunk)
            for group in range(len(counts)):
                first, last = max(edges[group], start), min(edges[group + 1], start + len(chunk))
                if first < last:
                    yield group, slice(first, last), logits[first - start : last - start]
            start += len(chunk)

    def guesses(self, logits: Tensor, drawn: list[int]) -> list[Guess]:
        """The drafter's, from the arguments of `score_candidates`."""
        score = (
            self._fused.score_candidates if self._fused else partial(score_candidates, self.policy)
        )
        return guesses_from(score(logits, drawn), drawn)

    @property
    def _fused(self) -> FusedModel | None:
        return self.route.fused if FUSED in self.route.names else None

    def on_device(self, array: NDArray[Any] | Tensor) -> Tensor:
        return torch.as_tensor(array).to(self.cache.device, non_blocking=True)
