"""One denoising round over the active sequences.

The blocks being denoised live in NumPy arrays on the host. A round sends the device index
tensors, runs the `Step`, and reads its result back once.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_difrl import draws
from lit_difrl.errors import UserError
from lit_difrl.sampling.step import Step

Indices = NDArray[np.int64]


def _bucket(count: int) -> int:
    """The next of four sizes an octave, so that few shapes recur and little is padding."""
    step = max(8, 1 << (count - 1).bit_length() >> 3)
    return -(-count // step) * step


def _pad(array: NDArray[Any], length: int, fill: float = 0) -> Tensor:
    padding = np.full((length - len(array), *array.shape[1:]), fill, array.dtype)
    return torch.from_numpy(np.concatenate([array, padding]))


class Decoder:
    """The current block of every slot, and the round that advances them.

    With `static`, every tensor is padded to one of a few shapes, as CUDA graphs need.
    """

    def __init__(self, step: Step, slots: int, static: bool) -> None:
        self.step, self.static = step, static
        self.policy, self.decoding, self.cache = step.policy, step.decoding, step.cache
        self.size = size = self.decoding.block_size or self.policy.block_size
        steps = self.decoding.steps_per_block or size
        self.quotas = size // steps + (np.arange(steps) < size % steps)

        self.tokens = np.zeros((slots, size), np.int64)
        self.masked = np.zeros((slots, size), bool)
        self.rounds = np.zeros((slots, size), np.int64)
        self.logprobs = np.zeros((slots, size), np.float32)
        self.start = np.zeros(slots, np.int64)
        """The position of the block's first token."""
        self.round = np.zeros(slots, np.int64)
        self.first_round = np.zeros(slots, np.int64)
        self.keys = np.zeros(slots, np.uint64)
        self.previous = np.zeros((slots, size), np.int64)
        self.uncached = np.zeros(slots, bool)
        """Whether `previous`, the block just finished, has yet to be written to the cache."""

    def open(self, slot: int, start: int, given: list[int], first_round: int, key: int) -> None:
        """Begin a sequence at the block at `start`, whose leading tokens `given` are known."""
        self.start[slot], self.keys[slot], self.uncached[slot] = start, key, False
        self.round[slot] = self.first_round[slot] = first_round
        self.tokens[slot] = given + [self.policy.mask_id] * (self.size - len(given))
        self.masked[slot] = np.arange(self.size) >= len(given)

    def next_block(self, slot: int) -> None:
        self.previous[slot], self.uncached[slot] = self.tokens[slot], True
        self.tokens[slot], self.masked[slot] = self.policy.mask_id, True
        self.start[slot] += self.size
        self.first_round[slot] = self.round[slot]

    def denoise(self, active: Indices) -> None:
        """Reveal some masked tokens in the block of each active slot."""
        step = self.step
        predictors = step.run(step.body, self.body_inputs(active))
        inputs = self.head_inputs(active, len(predictors) // self.size)
        result = step.run(step.head, [predictors, *inputs])
        candidates, logprobs, reveal = result.cpu().numpy()[:, : len(active)]
        if np.isnan(logprobs[self.masked[active]]).any():
            raise UserError(
                "the model's logits are not finite, so its weights are broken or have diverged. "
                "Go back to an earlier checkpoint, with a lower learning rate"
            )
        row, column = np.nonzero(reveal)
        slot = active[row]
        self.tokens[slot, column] = candidates[row, column]
        self.logprobs[slot, column] = logprobs[row, column]
        self.rounds[slot, column] = self.round[slot]
        self.masked[slot, column] = False
        self.round[active] += 1
        self.uncached[active] = False

    def body_inputs(self, active: Indices) -> list[Tensor]:
        """The active blocks, then the finished blocks that ride along to be cached."""
        size, cache, offsets, spare = self.size, self.cache, np.arange(self.size), len(self.start)
        closing = active[self.uncached[active]]
        slots = np.concatenate([active, closing])
        starts = np.concatenate([self.start[active], self.start[closing] - size])
        positions = starts[:, None] + offsets
        count = self.padded(len(slots))

        return [
            _pad(np.concatenate([self.tokens[active], self.previous[closing]]), count),
            _pad(positions, count),
            _pad(cache.locate(slots[:, None], positions), count, cache.pages * cache.page_tokens),
            _pad(slots, count),
            _pad(np.concatenate([np.full_like(active, spare), closing]), count, spare),
            *self.reading(slots, starts + size, count),
        ]

    def reading(self, slots: Indices, ends: Indices, blocks: int) -> list[Tensor]:
        """What each block reads of the cache, as `paged_attention` takes it."""
        width = None if self.static else self.cache.pages_for(int(ends.max()))
        # Longest first. A sequence's two blocks are neighbours, and so fetch its pages only once.
        order = np.lexsort((slots, -self.start[slots]))
        return [
            _pad(self.cache.table[slots, :width], blocks).contiguous(),
            _pad(ends, blocks, 1),
            torch.from_numpy(np.concatenate([order, np.arange(len(slots), blocks)])),
        ]

    def head_inputs(self, active: Indices, blocks: int) -> list[Tensor]:
        masked = self.masked[active]
        row, column = np.nonzero(masked)
        slot = active[row, None]
        positions = self.start[slot] + column[:, None]
        uniforms = draws.uniform(self.keys[slot], positions, self.round[slot], np.arange(2))
        quota = self.quotas[self.round[active] - self.first_round[active]]
        rows = self.padded(len(row))
        return [
            _pad(row * self.size + column, rows),
            _pad(uniforms, rows, 0.5),
            _pad(masked, blocks),
            _pad(quota, blocks),
        ]

    def padded(self, count: int) -> int:
        return _bucket(count) if self.static else count
