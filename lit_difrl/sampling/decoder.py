"""One denoising round over the active sequences.

The blocks being denoised live in NumPy arrays on the host. A round sends the device index
tensors, runs two functions of tensors alone, and reads their result back once.

Shapes: N active sequences, B block size, T tokens, R masked positions, P pages.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_difrl import draws
from lit_difrl.errors import UserError
from lit_difrl.policy import Policy
from lit_difrl.policy.vocabulary import chunk_rows, logits_without
from lit_difrl.sampling.cache import PagedAttention, PagedCache
from lit_difrl.sampling.config import Decoding
from lit_difrl.sampling.unmasking import choose, draw

Indices = NDArray[np.int64]


def _bucket(count: int) -> int:
    """The next size of 2^k or 1.5 * 2^k, so that few shapes recur and under a third is padding."""
    if count == 0:
        return 0
    power = 1 << max(3, (count - 1).bit_length())
    return power * 3 // 4 if 8 < count <= power * 3 // 4 else power


def _pad(array: NDArray[Any], length: int, fill: float = 0) -> NDArray[Any]:
    padding = np.full((length - len(array), *array.shape[1:]), fill, array.dtype)
    return np.concatenate([array, padding])


class Decoder:
    """The current block of every slot, and the round that advances them.

    With `static`, every tensor is padded to one of a few shapes, as CUDA graphs need.
    """

    def __init__(
        self, policy: Policy, decoding: Decoding, cache: PagedCache, slots: int, static: bool
    ) -> None:
        self.policy, self.decoding, self.cache = policy, decoding, cache
        self.size = size = decoding.block_size or policy.block_size
        steps = decoding.steps_per_block or size
        self.quotas = size // steps + (np.arange(steps) < size % steps)
        self.padded: Callable[[int], int] = _bucket if static else int
        self.run_body: Callable[..., Tensor] = self.body
        self.run_head: Callable[..., Tensor] = self.head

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
        self.last_hidden = torch.zeros(
            slots + 1, policy.hidden_size, dtype=policy.dtype, device=policy.device
        )
        """Of each slot's last finished token, for `shift`. The extra row is for padding."""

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
        device, count = self.policy.device, len(active)
        inputs = self.body_inputs(active)
        predictors = self.run_body(*(torch.from_numpy(x).to(device) for x in inputs))
        inputs = self.head_inputs(active)
        result = self.run_head(predictors, *(torch.from_numpy(x).to(device) for x in inputs))
        candidates, logprobs, reveal = result.cpu().numpy()[:, :count]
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

    def body_inputs(self, active: Indices) -> tuple[NDArray[Any], ...]:
        """The active blocks, then the finished blocks that ride along to be cached."""
        size, cache, offsets = self.size, self.cache, np.arange(self.size)
        closing = active[self.uncached[active]]
        count, closed = self.padded(len(active)), self.padded(len(closing))

        def both(current: Indices, finished: Indices, fill: int = 0) -> Indices:
            return np.concatenate(
                [_pad(current, count, fill), _pad(finished, closed, fill)]
            ).ravel()

        now = self.start[active, None] + offsets
        before = self.start[closing, None] - size + offsets
        cells = both(
            cache.locate(active[:, None], now),
            cache.locate(closing[:, None], before),
            cache.pages * cache.page_tokens,
        )

        # Each slot has one or two blocks of queries, and each block sees up to its own end.
        block, end = np.zeros((2, len(self.start), 2 if closed else 1), np.int64)
        block[active, 0], end[active, 0] = np.arange(len(active)), self.start[active] + size
        block[closing, -1], end[closing, -1] = count + np.arange(len(closing)), self.start[closing]
        owner, place = cache.owner[: cache.used], cache.place[: cache.used]
        queries = (block[owner, :, None] * size + offsets).reshape(cache.used, -1)
        visible = (end[owner] - place[:, None] * cache.page_tokens).repeat(size, axis=1)
        pages = min(self.padded(cache.used), cache.pages)

        return (
            both(self.tokens[active], self.previous[closing]),
            both(now, before),
            cells,
            _pad(queries, pages),
            _pad(visible, pages),
            _pad(active, count, len(self.start)),
            _pad(closing, closed, len(self.start)),
        )

    def body(
        self,
        token_ids: Tensor,
        positions: Tensor,
        cells: Tensor,
        queries: Tensor,
        visible: Tensor,
        active: Tensor,
        closing: Tensor,
    ) -> Tensor:
        """[N * B, hidden]: the hidden state that predicts each position of the active blocks."""
        attention = PagedAttention(self.cache, cells, queries, visible)
        blocks = self.policy(token_ids, positions, attention).unflatten(0, (-1, self.size))
        current = blocks[: active.shape[0]]
        if self.policy.shift:
            self.last_hidden.index_copy_(0, closing, blocks[active.shape[0] :, -1])
            current = torch.cat([self.last_hidden[active, None], current[:, :-1]], dim=1)
        return current.flatten(0, 1)

    def head_inputs(self, active: Indices) -> tuple[NDArray[Any], ...]:
        masked, count = self.masked[active], self.padded(len(active))
        row, column = np.nonzero(masked)
        slot = active[row, None]
        positions = self.start[slot] + column[:, None]
        uniforms = draws.uniform(self.keys[slot], positions, self.round[slot], np.arange(2))
        quota = self.quotas[self.round[active] - self.first_round[active]]
        rows = self.padded(len(row))
        return (
            _pad(row * self.size + column, rows),
            _pad(uniforms, rows, 0.5),
            _pad(masked, count),
            _pad(quota, count),
        )

    def head(
        self, predictors: Tensor, rows: Tensor, uniforms: Tensor, masked: Tensor, quota: Tensor
    ) -> Tensor:
        """[3, N, B]: candidates, log-probabilities and what to reveal, as one copy to the host."""
        weight, mask_id = self.policy.head.weight, self.policy.mask_id
        chunks = -(-rows.shape[0] // chunk_rows(weight))
        drawn = [
            draw(logits_without(hidden, weight, mask_id), uniform, self.decoding)
            for hidden, uniform in zip(
                predictors[rows].chunk(chunks), uniforms.chunk(chunks), strict=True
            )
        ]
        row_of = (masked.flatten().cumsum(0) - 1).clamp(min=0).view_as(masked)
        candidates, logprobs, certainty = (torch.cat(x)[row_of] for x in zip(*drawn, strict=True))
        reveal = choose(certainty, masked, quota, self.decoding)
        return torch.stack([candidates.float(), logprobs, reveal.float()])
