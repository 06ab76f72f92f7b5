"""Block diffusion: a round reveals some masked tokens in each sequence's current block.

The blocks live in NumPy arrays on the host. A round sends the device index tensors, and reads
its result back once. Shapes: N sequences, B block size, H hidden size.
"""

from __future__ import annotations

from itertools import repeat

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_difrl import draws
from lit_difrl.sampling.decoder import by_decoding, require_finite
from lit_difrl.sampling.runner import ForwardInput, Indices, ModelRunner
from lit_difrl.sampling.sequence import Sequence
from lit_difrl.sampling.unmasking import choose, draw


class Denoiser:
    """The current block of every slot, and the round that advances them."""

    def __init__(self, runner: ModelRunner, size: int) -> None:
        self.runner, self.policy, self.size, self.rows_run = runner, runner.policy, size, 0
        slots, policy = len(runner.cache.table), runner.policy
        self.tokens = np.zeros((slots, size), np.int64)
        self.masked = np.zeros((slots, size), bool)
        self.rounds = np.zeros((slots, size), np.int64)
        self.logprobs = np.zeros((slots, size), np.float32)
        self.quotas = np.zeros((slots, size), np.int64)
        """The fewest tokens that each of a block's rounds reveals."""
        self.start = np.zeros(slots, np.int64)
        """The position of the block's first token."""
        self.round = np.zeros(slots, np.int64)
        self.first_round = np.zeros(slots, np.int64)
        self.keys = np.zeros(slots, np.uint64)
        self.previous = np.zeros((slots, size), np.int64)
        self.uncached = np.zeros(slots, bool)
        """Whether `previous`, the block just finished, has yet to be written to the cache."""
        self.last_hidden = policy.head.weight.new_zeros(slots, policy.hidden_size)
        """Of each slot's last finished token, for `shift`."""

    def open(self, slot: int, sequence: Sequence, last_hidden: Tensor | None) -> None:
        size, given = self.size, sequence.known[sequence.length - sequence.given :]
        steps = sequence.request.decoding.steps_per_block or size
        self.quotas[slot] = size // steps + (np.arange(size) < size % steps)
        self.start[slot], self.uncached[slot] = sequence.length - len(given), False
        self.keys[slot] = sequence.request.key
        self.round[slot] = self.first_round[slot] = sequence.next_round
        self.tokens[slot] = given + [self.policy.mask_id] * (size - len(given))
        self.masked[slot] = (np.arange(size) >= len(given)) & self._within(slot, sequence)
        if last_hidden is not None:
            self.last_hidden[slot] = last_hidden

    def advance(self, active: dict[int, Sequence]) -> dict[int, int]:
        slots, sequences = np.fromiter(active, np.int64), list(active.values())
        predictors = self._predictors(slots, sequences)
        candidates, logprobs, reveal = self._draw(slots, sequences, predictors)
        require_finite(logprobs[self.masked[slots]])
        row, column = np.nonzero(reveal)
        slot = slots[row]
        self.tokens[slot, column] = candidates[row, column]
        self.logprobs[slot, column] = logprobs[row, column]
        self.rounds[slot, column] = self.round[slot]
        self.masked[slot, column] = False
        self.round[slots] += 1
        self.uncached[slots] = False
        for sequence in sequences:
            sequence.forwards += 1
        finished = slots[~self.masked[slots].any(1)].tolist()
        return {slot: self._close_block(slot, active[slot]) for slot in finished}

    def unfinished(self, slot: int, sequence: Sequence) -> list[int | None]:
        if self.uncached[slot]:
            return []
        places = zip(self.tokens[slot].tolist(), self.masked[slot], strict=True)
        block = [None if masked else token for token, masked in places]
        return block[sequence.given : sequence.end - self.start[slot]]

    def _within(self, slot: int, sequence: Sequence) -> NDArray[np.bool_]:
        """A canvas can end in the middle of a block."""
        return self.start[slot] + np.arange(self.size) < sequence.end

    def _predictors(self, active: Indices, sequences: list[Sequence]) -> Tensor:
        """[N, B, H]. The blocks just finished ride along, to be cached."""
        size, on_device = self.size, self.runner.on_device
        closing = active[self.uncached[active]]
        slots = np.concatenate([active, closing])
        starts = np.concatenate([self.start[active], self.start[closing] - size])
        token_ids = np.concatenate([self.tokens[active], self.previous[closing]])
        positions, counts = starts[:, None] + np.arange(size), np.full_like(slots, size)
        rows = ForwardInput(slots, token_ids, positions, starts, counts, np.zeros_like(token_ids))
        hidden, self.rows_run = self.runner.forward(rows), token_ids.size
        blocks, closed = hidden[: len(active)], hidden[len(active) :]
        if not self.policy.shift:
            return blocks
        self.last_hidden[on_device(closing)] = closed[:, -1]
        return torch.cat([self.last_hidden[on_device(active), None], blocks[:, :-1]], dim=1)

    def _draw(
        self, active: Indices, sequences: list[Sequence], predictors: Tensor
    ) -> NDArray[np.float32]:
        """[3, N, B]: candidates, log-probabilities and what to reveal."""
        masked, on_device = self.masked[active], self.runner.on_device
        row, column = np.nonzero(masked)
        slot = active[row, None]
        positions = self.start[slot] + column[:, None]
        uniforms = on_device(draws.uniform(self.keys[slot], positions, self.round[slot], [0, 1]))
        hidden = predictors[on_device(row), on_device(column)]
        decodings, counts = by_decoding(sequences, masked.sum(1).tolist())
        drawn = [
            draw(logits, uniforms[rows], decodings[group])
            for group, rows, logits in self.runner.logits(hidden, counts)
        ]
        row_of = on_device((masked.cumsum() - 1).clip(min=0).reshape(masked.shape))
        candidates, logprobs, certainty = (torch.cat(x)[row_of] for x in zip(*drawn, strict=True))

        quota = self.quotas[active, self.round[active] - self.first_round[active]]
        _, counts = by_decoding(sequences, repeat(1, len(sequences)))
        parts = (x.split(counts) for x in (certainty, on_device(masked), on_device(quota)))
        reveal = torch.cat([choose(*group) for group in zip(*parts, decodings, strict=True)])
        return torch.stack([candidates.float(), logprobs, reveal.float()]).cpu().numpy()

    def _close_block(self, slot: int, sequence: Sequence) -> int:
        new, before = slice(sequence.given, sequence.end - self.start[slot]), sequence.length
        sequence.token_ids += self.tokens[slot, new].tolist()
        sequence.rounds += self.rounds[slot, new].tolist()
        sequence.logprobs += self.logprobs[slot, new].tolist()
        self.previous[slot], self.uncached[slot] = self.tokens[slot], True
        self.start[slot] += self.size
        self.tokens[slot], self.masked[slot] = self.policy.mask_id, self._within(slot, sequence)
        self.first_round[slot] = self.round[slot]
        return sequence.length - before
