"""Full attention: every round runs the prompt and the whole canvas, masks still to come included.

No cache is exact, so a sequence's pages only hold each layer's keys while that layer attends.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from lit_difrl.sampling.denoising import Denoiser
from lit_difrl.sampling.runner import ForwardInput, Indices, ModelRunner
from lit_difrl.sampling.sequence import Sequence

# Rows that read their sequence's keys together.
CPU_ROWS, GPU_ROWS = 16, 64


class CanvasDenoiser(Denoiser):
    """Blocks only say which masks may be revealed next. A forward takes about `tokens` rows."""

    def __init__(self, runner: ModelRunner, size: int, tokens: int) -> None:
        super().__init__(runner, size)
        self.most_tokens = tokens
        self.together = GPU_ROWS if runner.cache.device.type == "cuda" else CPU_ROWS

    def _predictors(self, active: Indices, sequences: list[Sequence]) -> Tensor:
        lengths = np.array([sequence.rows for sequence in sequences])
        self.rows_run = int(lengths.sum())
        forwards = (lengths.cumsum() - lengths) // self.most_tokens
        groups = np.split(np.arange(len(active)), np.flatnonzero(np.diff(forwards)) + 1)
        return torch.cat([self._run(active[x], [sequences[n] for n in x]) for x in groups])

    def _run(self, slots: Indices, sequences: list[Sequence]) -> Tensor:
        lengths, size = np.array([sequence.rows for sequence in sequences]), self.together
        pieces = -(-lengths // size)
        firsts = (pieces.cumsum() - pieces) * size
        token_ids = np.full(pieces.sum() * size, self.policy.mask_id)
        for slot, sequence, first in zip(slots, sequences, firsts, strict=True):
            so_far = [*sequence.known, *self.tokens[slot]][: sequence.rows]
            token_ids[first : first + len(so_far)] = so_far
        token_ids, ends = token_ids.reshape(-1, size), lengths.repeat(pieces)
        starts = np.arange(len(ends)) * size - firsts.repeat(pieces)
        places = starts[:, None] + np.arange(size), starts, np.minimum(size, ends - starts)
        rows = ForwardInput(
            slots.repeat(pieces), token_ids, *places, np.zeros_like(token_ids), ends=ends
        )
        block = self.start[slots, None] + np.arange(self.size) - self.policy.shift
        wanted = firsts[:, None] + np.minimum(block, lengths[:, None] - 1)
        return self.runner.forward(rows).flatten(0, 1)[self.runner.on_device(wanted)]
