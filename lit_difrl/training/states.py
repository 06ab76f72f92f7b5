"""States: the partly masked blocks in which a response's tokens are scored.

Shapes: S states, B block size, N blocks that hold generated tokens.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lit_difrl import draws
from lit_difrl.policy.attention import Indices
from lit_difrl.sampling.sequence import whole_blocks
from lit_difrl.types import Trajectory

Flags = NDArray[np.bool_]
StateKind = Literal["all", "one", "random", "coupled"]


@dataclass(frozen=True)
class States:
    """The states of one response. Its scored tokens are counted state by state, left to right."""

    blocks: Indices
    """[S], counted from position 0."""
    masked: Flags
    """[S, B]"""
    scored: Flags
    """[S, B], all of them masked."""
    revealed: Flags
    """[S, B], what the sampler revealed from exactly this state."""
    masked_prompt: tuple[int, ...] = field(default=(), kw_only=True)
    """Positions of the prompt that every state sees as masks."""

    @staticmethod
    def join(parts: Sequence[States]) -> States:
        """One after another, with the first one's prompt."""
        names = "blocks", "masked", "scored", "revealed"
        joined: Any = {name: np.concatenate([getattr(x, name) for x in parts]) for name in names}
        return replace(parts[0], **joined)

    @cached_property
    def positions(self) -> Indices:
        """Where each scored token is in the whole sequence."""
        state, column = np.nonzero(self.scored)
        return self.blocks[state] * self.masked.shape[1] + column

    def per_token(self, values: NDArray[Any]) -> NDArray[Any]:
        """A value for each state [S], repeated for each of its scored tokens."""
        return np.repeat(values, self.scored.sum(1))

    def scoring(self, scored: Flags) -> States:
        """The same states with other tokens scored, less those that are left with none."""
        keep = scored.any(1)
        return replace(
            self,
            blocks=self.blocks[keep],
            masked=self.masked[keep],
            scored=scored[keep],
            revealed=self.revealed[keep],
        )


@dataclass(frozen=True)
class DraftStates(States):
    """A drafter's states: up to B noisy rows each, on no grid.

    `blocks` has the position of each state's first row, and `masked` which rows it has. A row
    scores the token after its own position.
    """

    noise: Indices
    """[S, B], the rows' token ids."""

    @cached_property
    def positions(self) -> Indices:
        state, column = np.nonzero(self.scored)
        return self.blocks[state] + column + 1

    def scoring(self, scored: Flags) -> States:
        return replace(super().scoring(scored), noise=self.noise[scored.any(1)])  # type: ignore[call-arg]


class Blocks:
    """A response on the block grid, and each way to draw its states.

    Args:
        trajectory: The response.
        size: The block size. A block may reach beyond the response, and is then masked there.
        key: Names the draws.
        length: How many of its tokens may be scored, if not all.
    """

    def __init__(self, trajectory: Trajectory, size: int, key: int, length: int | None = None):
        prompt = len(trajectory.prompt_ids)
        end = whole_blocks(prompt + len(trajectory.token_ids), size)
        self._positions = np.arange(prompt // size * size, end).reshape(-1, size)
        self._numbers = self._positions[:, 0] // size
        self._places = self._positions - prompt
        self._beyond = beyond = self._places >= len(trajectory.token_ids)
        self._generated = (self._places >= 0) & ~beyond
        length = trajectory.length if length is None else length
        self._scorable = self._generated & (self._places < length)
        # What follows a reference's end is unknown, so it stays masked.
        self._unknown = beyond | ((self._places >= trajectory.length) & (not trajectory.rounds))
        self._trajectory, self._key = trajectory, key

    def remasked(self, *draw: int) -> Blocks:
        """For masks that are not the sampler's: new draws, and nothing visible past the end."""
        fresh = copy.copy(self)
        fresh._key = draws.key(self._key, *draw)
        fresh._unknown = self._places >= self._trajectory.length
        return fresh

    def states(
        self, kind: StateKind, shrink: int = 1, mask_rate: tuple[float, float] = (0.0, 1.0)
    ) -> States:
        """States of that kind, with every masked token of the response scored."""
        if kind == "all":
            return self.rounds(shrink)
        return self.one_round() if kind == "one" else self.random(mask_rate, kind == "coupled")

    def rounds(self, shrink: int = 1, once: bool = False) -> States:
        """Every `shrink`-th round. With `once`, a token is scored only where it was last masked."""
        when = self._round_in_block()
        row, start = np.nonzero(np.arange(when.shape[1]) * shrink <= when.max(1, keepdims=True))
        when, start = when[row], start[:, None] * shrink
        return self._build(row, when >= start, not once or when < start + shrink)

    def one_round(self) -> States:
        """For each block, one of the rounds in which a scored token was still masked."""
        when = self._round_in_block()
        choices = np.where(self._scorable, when, -1).max(1) + 1
        start = (self._per_block("round") * choices).astype(np.int64)[:, None]
        return self._build(np.arange(len(start)), when >= start)

    def random(self, rate: tuple[float, float], coupled: bool = False) -> States:
        low, high = rate
        noise = self._noise()
        masked = noise < (low + (high - low) * self._per_block("rate"))[:, None]
        masked = self._generated & (masked | self._lowest(noise, np.ones(len(noise), np.int64)))
        row = np.arange(len(masked))
        if coupled:
            row, masked = np.tile(row, 2), np.concatenate([masked, self._generated & ~masked])
        return self._build(row, masked)

    def bound(self) -> tuple[States, NDArray[np.float32]]:
        """States for the evidence lower bound, and the weight of each scored token in it."""
        sizes = self._scorable.sum(1)
        counts = (self._per_block("count") * sizes).astype(np.int64) + 1
        states = self._build(np.arange(len(sizes)), self._lowest(self._noise(), counts))
        return states, states.per_token((sizes / counts)[sizes > 0]).astype(np.float32)

    def coupled_bound(self) -> tuple[States, NDArray[np.float32]]:
        """Like `bound`, from a mask of 0 to all of each block's tokens and from its complement."""
        sizes, row = self._scorable.sum(1), np.arange(len(self._numbers))
        counts = (self._per_block("count") * (sizes + 1)).astype(np.int64)
        masked = self._lowest(self._noise(), counts)
        states = self._build(np.tile(row, 2), np.concatenate([masked, self._scorable & ~masked]))
        weights = (sizes[states.blocks - self._numbers[0]] + 1) / states.scored.sum(1) / 2
        return states, states.per_token(weights).astype(np.float32)

    def block_wise(self, size: int, context_rate: float, turn: int) -> States:
        """Under full attention, a canvas as it might be while one block of `size` is decoded.

        That block has 1 to all of its tokens masked, later ones all, and whatever comes before it
        each at `context_rate`. Successive turns take different blocks, while there are any.
        """
        block = self._places // size
        count = block[self._scorable].max() + 1
        order = draws.uniform(draws.key(self._key, "block"), np.arange(count)).argsort()
        chosen, own = order[turn % count], self.remasked(turn)
        noise, inside = own._noise(), self._scorable & (block == chosen)
        counts = (own._per_block("count") * inside.sum()).astype(np.int64) + 1
        around = np.where(block < chosen, noise < context_rate, block > chosen)
        return own._build(np.arange(1), around | own._lowest(np.where(inside, noise, 2), counts))

    def mask_prompt(self, states: States, rate: float) -> States:
        """Those states, after a prompt whose tokens are each masked at that rate."""
        positions = np.arange(len(self._trajectory.prompt_ids))
        noise = draws.uniform(draws.key(self._key, "prompt"), positions)
        hidden = tuple(positions[noise < rate].tolist())
        return replace(states, masked_prompt=hidden, revealed=states.revealed & (not hidden))

    def _round_in_block(self) -> Indices:
        """[N, B]: the round that revealed each token, from its block's first; -1 for the prompt."""
        rounds = np.take(self._trajectory.rounds, self._places, mode="clip")
        return np.where(self._generated, rounds - rounds.min(1, keepdims=True), -1)

    def _per_block(self, purpose: str) -> NDArray[np.float64]:
        return draws.uniform(draws.key(self._key, purpose), self._numbers).astype(np.float64)

    def _noise(self) -> NDArray[np.float32]:
        return draws.uniform(draws.key(self._key, "mask"), self._positions)

    def _lowest(self, noise: NDArray[np.float32], counts: Indices) -> Flags:
        """In each block, that many scorable positions, chosen by their noise."""
        ranks = np.where(self._scorable, noise, 2).argsort(1, stable=True).argsort(1)
        return self._scorable & (ranks < counts[:, None])

    def _revealed(self, row: Indices, masked: Flags) -> Flags:
        """What the sampler revealed next, in those of the states that it went through."""
        if not self._trajectory.rounds:
            return np.zeros_like(masked)
        when = self._round_in_block()[row]
        start = np.where(masked & self._generated[row], when, when.max(initial=0) + 1)
        start = start.min(1, keepdims=True)
        visited = (masked == ((when >= start) | self._beyond[row])).all(1, keepdims=True)
        return visited & (when == start)

    def _build(self, row: Indices, masked: Flags, due: Flags | bool = True) -> States:
        masked = masked | self._unknown[row]
        states = States(self._numbers[row], masked, masked, self._revealed(row, masked))
        return states.scoring(masked & self._scorable[row] & due)


def state_checks(
    kind: StateKind, shrink: int, mask_rate: tuple[float, float]
) -> list[tuple[bool, str]]:
    """For `errors.require`: what an objective's settings for its states must satisfy."""
    low, high = mask_rate
    return [
        (shrink <= 1 or kind == "all", "shrink merges rounds, so it needs states: all"),
        (low <= high, "mask_rate must be [low, high], between 0 and 1"),
    ]
