"""Chooses an engine's fast paths, each by comparing it with the plain path on the real model."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from torch import Tensor

from lit_difrl.policy import Policy
from lit_difrl.policy.fast_path import FastPaths, disagreement
from lit_difrl.policy.memory import is_out_of_memory, release_memory
from lit_difrl.sampling.cache import PagedCache
from lit_difrl.sampling.compiled import CompiledLayers
from lit_difrl.sampling.config import EngineConfig
from lit_difrl.sampling.fused import FusedModel, can_fuse
from lit_difrl.sampling.kernels import has_kernel
from lit_difrl.sampling.runner import (
    COMPILE,
    FUSED,
    GRAPHS,
    KERNEL,
    ForwardInput,
    ModelRunner,
    Route,
)


def offered(policy: Policy, config: EngineConfig) -> list[str]:
    """The paths that could serve this model here, each of which builds on those before."""
    captured = policy.device.type == "cuda" and config.cuda_graphs
    kernel = has_kernel(policy.device, policy.dtype, policy.architecture.head_size)
    able = {KERNEL: kernel, FUSED: can_fuse(policy), COMPILE: captured, GRAPHS: captured}
    return [name for name, can in able.items() if can]


def choose_route(policy: Policy, config: EngineConfig, paths: FastPaths, page: int) -> Route:
    """A path is compared once for each kind of model, and not again when the weights move."""
    names = tuple(name for name in offered(policy, config) if name not in paths.failures)
    fused = FusedModel(policy) if FUSED in names else None
    compiled = CompiledLayers(policy) if COMPILE in names else None

    @cache
    def logits(tried: tuple[str, ...]) -> Tensor:
        return _probe(policy, Route(tried, fused, compiled), page)

    @cache
    def problem(tried: tuple[str, ...]) -> str | None:
        expected = logits(())
        if not expected.isfinite().all():  # sampling will say what is wrong with the weights
            return None
        try:
            return disagreement(logits(tried), expected, policy.dtype)
        except Exception as error:  # compilers raise many kinds
            if is_out_of_memory(error) and GRAPHS not in tried:
                raise
            release_memory()
            return str(error) or type(error).__name__

    kind = policy.source, policy.device, policy.dtype, policy.has_adapter
    kept: tuple[str, ...] = ()
    for name in names:
        tried = (*kept, name)
        if (name, kind) not in paths.passed:
            logits(())  # what fails on the plain path is no fault of a fast one
        # All together first, since they usually pass.
        if paths.admit(name, kind, lambda x=tried: problem(names) and problem(x)):  # type: ignore[misc]
            kept = tried
    return Route(kept, fused if FUSED in kept else None, compiled, paths)


@torch.no_grad()
def _probe(policy: Policy, route: Route, page: int) -> Tensor:
    """The clean rows' logits for two sequences: a causal one of two blocks, and a block."""
    shape = policy.architecture, 2 * -(-8 // page), page, 2, 8
    cache = PagedCache(*shape, policy.dtype, policy.device)
    for slot in (0, 1):
        cache.reserve(slot, 8)
    runner, starts, counts = ModelRunner(policy, cache, route), np.array([0, 4, 0]), np.full(3, 4)
    unseen = np.array([[7, 3, 1, 0], [7, 3, 1, 0], [0, 0, 0, 0]])
    depths = np.zeros_like(unseen)
    depths[1, -1] = policy.drafter is not None
    for seed in (1, 0) if GRAPHS in route.names else (0,):  # a graph is replayed on new inputs
        token_ids = np.random.default_rng(seed).integers(0, min(policy.vocab_size, 2**14), (3, 4))
        places = starts[:, None] + np.arange(4), starts, counts, unseen
        rows = ForwardInput(
            np.array([0, 0, 1]), token_ids, *places, depths if depths.any() else None
        )
        hidden = runner.forward(rows)[runner.on_device(depths == 0)]
    logits = torch.cat([part for *_, part in runner.logits(hidden, [len(hidden)])])
    logits[:, policy.mask_id : policy.mask_id + 1] = 0
    return logits
