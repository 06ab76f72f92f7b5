"""Reading the whole blocks of several prompts into the cache."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from lit_difrl.sampling.runner import ForwardInput, ModelRunner

# Rows that attend together: enough to fill a kernel's tile, and few enough to waste little.
CPU_ROWS, GPU_ROWS = 8, 16


def prefill(
    runner: ModelRunner, contexts: dict[int, list[int]], block_size: int, tokens: int
) -> Tensor:
    """Cache each slot's context, `tokens` at a time. Returns its last hidden state, [slots, H]."""
    together = GPU_ROWS if runner.cache.device.type == "cuda" else CPU_ROWS
    size = block_size * max(1, together // block_size)
    pieces = [
        (slot, start, min(size, len(context) - start), len(context))
        for slot, context in contexts.items()
        for start in range(0, len(context), size)
    ]
    slots, starts, counts, lengths = np.array(pieces).T.copy()
    token_ids = np.concatenate([np.pad(x, (0, -len(x) % size)) for x in contexts.values()])
    token_ids, offsets = token_ids.reshape(-1, size), np.arange(size)
    positions = starts[:, None] + offsets
    later = counts[:, None] - (offsets // block_size + 1) * block_size
    unseen = (1 << later.clip(min=0)) - 1

    last, at_once = [], max(1, tokens // size)
    for first in range(0, len(pieces), at_once):
        some = slice(first, first + at_once)
        parts = slots, token_ids, positions, starts, counts, unseen
        hidden = runner.forward(ForwardInput(*(part[some] for part in parts)))
        ending = np.flatnonzero((starts + counts == lengths)[some])
        last.append(hidden[runner.on_device(ending), runner.on_device(counts[some][ending] - 1)])
    return torch.cat(last)
