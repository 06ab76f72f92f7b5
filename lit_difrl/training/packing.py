"""Packs examples into flat micro-batches, with no padding.

With blocks of 4, two samples of one 6-token prompt, and two states of the first, lie like this:

    tokens      p p p p | p p a b | p p _ _ | _ _ _ _ | p p _ d
    positions   0 1 2 3 | 4 5 6 7 | 4 5 6 7 | 8 9 . . | 4 5 6 7
                prompt    clean     state     state     state of the second sample

The prompt's whole blocks are there once for all its samples. A sample's clean tokens follow, as
far as its last state needs them. So each token sees three spans: of the prompt, of its sample's
clean tokens, and its own state.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lit_difrl.policy.attention import Spans
from lit_difrl.training.example import Example, by_sample
from lit_difrl.training.states import Indices


@dataclass(frozen=True)
class Grid:
    """How a model reads a sequence."""

    block_size: int
    shift: bool
    mask_id: int

    @property
    def causal(self) -> bool:
        """Then the token before predicts each one, and the states themselves need not be run."""
        return self.block_size == 1 and self.shift


@dataclass(frozen=True)
class Read:
    """The scored tokens of one example that a micro-batch holds."""

    example: Example
    index: Indices
    """Which of the example's scored tokens they are."""
    predictors: Indices
    """The packed tokens whose hidden states predict them."""
    own: Indices
    """Their own packed tokens; on a causal grid, their predictors."""


@dataclass(frozen=True)
class Packed:
    """One micro-batch of T tokens."""

    token_ids: Indices
    positions: Indices
    spans: Spans
    reads: list[Read]

    @classmethod
    def idle(cls) -> Packed:
        """One token and nothing to score, for a rank that must keep in step with the others."""
        zero = np.zeros(1, np.int64)
        return cls(zero, zero, np.array([[[0, 1], [0, 0], [0, 0]]]), [])


class _Sequence:
    """One sample, with the distinct states of all its examples in block order."""

    def __init__(self, examples: list[Example], grid: Grid) -> None:
        trajectory, size = examples[0].sample.trajectory, grid.block_size
        self.examples, self.grid = examples, grid
        self.tokens = np.array(trajectory.prompt_ids + trajectory.token_ids)
        self.prompt = tuple(trajectory.prompt_ids[: len(trajectory.prompt_ids) // size * size])
        if grid.causal:
            rows = [example.states.positions[:, None] for example in examples]
        else:
            rows = [np.column_stack([e.states.blocks, e.states.masked]) for e in examples]
        distinct, inverse = np.unique(np.concatenate(rows), axis=0, return_inverse=True)
        self.starts, self.masked = distinct[:, 0] * size, distinct[:, 1:].astype(bool)
        self.state_tokens = self.masked.shape[1]
        numbers = np.split(inverse.ravel(), np.cumsum([len(row) for row in rows])[:-1])
        self.state_of_token = [
            number if grid.causal else example.states.per_token(number)
            for example, number in zip(examples, numbers, strict=True)
        ]

    def pieces(self, budget: int) -> Iterator[_Piece]:
        """Its states, cut into runs that each fit the budget with the clean tokens they need."""
        clean = int(self.starts[-1])
        # The clean tokens cannot be cut. With little room beside them, they would be run for
        # a handful of states at a time.
        limit = max(budget, clean + max(clean // 4, self.state_tokens))
        first, count = 0, len(self.starts)
        while first < count:
            sizes = self.starts[first:] + self.state_tokens * np.arange(1, count - first + 1)
            last = first + int(np.searchsorted(sizes, limit, side="right"))
            yield _Piece(self, first, last, int(sizes[last - first - 1]) - len(self.prompt))
            first = last


@dataclass(frozen=True)
class _Piece:
    sequence: _Sequence
    first: int
    last: int
    tokens: int
    """Without the prompt's whole blocks."""


@dataclass
class _Bin:
    pieces: dict[tuple[int, ...], list[_Piece]] = field(default_factory=dict)
    tokens: int = 0

    def cost(self, piece: _Piece) -> int:
        prompt = piece.sequence.prompt
        return piece.tokens + (0 if prompt in self.pieces else len(prompt))

    def add(self, piece: _Piece) -> None:
        self.tokens += self.cost(piece)
        self.pieces.setdefault(piece.sequence.prompt, []).append(piece)


def pack(examples: Sequence[Example], grid: Grid, budget: int) -> list[Packed]:
    """Micro-batches of at most `budget` tokens, unless one sequence's clean tokens need more."""
    groups: dict[tuple[int, ...], list[_Piece]] = {}
    for same_sample in by_sample([example for example in examples if example.size]):
        sequence = _Sequence(same_sample, grid)
        groups.setdefault(sequence.prompt, []).extend(sequence.pieces(budget))
    bins: list[_Bin] = []
    for group in sorted(groups.values(), key=lambda group: -max(p.tokens for p in group)):
        for piece in sorted(group, key=lambda piece: -piece.tokens):
            roomy = [b for b in bins if b.tokens + b.cost(piece) <= budget]
            if not roomy:
                bins.append(_Bin())
            min(roomy or bins[-1:], key=lambda b: b.cost(piece)).add(piece)
    return [_Layout(grid).of(filled) for filled in bins]


class _Layout:
    """Writes one bin's tokens in a row."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.length = grid, 0
        self.parts: list[tuple[Indices, Indices, Spans]] = []
        self.reads: list[Read] = []

    def of(self, filled: _Bin) -> Packed:
        for prompt, pieces in filled.pieces.items():
            at, positions = self.length, np.arange(len(prompt))
            self._append(np.array(prompt, np.int64), positions, (at, at + self._ends(positions)))
            for piece in pieces:
                self._add(piece, at)
        token_ids, positions, spans = map(np.concatenate, zip(*self.parts, strict=True))
        return Packed(token_ids, positions, spans, self.reads)

    def _add(self, piece: _Piece, prompt_at: int) -> None:
        sequence, size = piece.sequence, self.grid.block_size
        shared, clean_at = len(sequence.prompt), self.length
        starts = sequence.starts[piece.first : piece.last]
        prompt = (prompt_at, prompt_at + shared)

        positions = np.arange(shared, starts[-1])
        clean = (clean_at, clean_at + self._ends(positions) - shared)
        self._append(sequence.tokens[positions], positions, prompt, clean)

        states_at = self.length
        if not self.grid.causal:
            positions = (starts[:, None] + np.arange(size)).ravel()
            masked = sequence.masked[piece.first : piece.last].ravel()
            token_ids = np.where(masked, self.grid.mask_id, sequence.tokens[positions])
            clean = (clean_at, clean_at + starts.repeat(size) - shared)
            own = states_at + np.arange(len(starts)).repeat(size) * size
            self._append(token_ids, positions, prompt, clean, (own, own + size))

        for example, state in zip(sequence.examples, sequence.state_of_token, strict=True):
            index = np.flatnonzero((state >= piece.first) & (state < piece.last))
            positions = example.states.positions[index]
            own = states_at + (state[index] - piece.first) * size + positions % size
            before = positions - 1 + np.where(positions <= shared, prompt_at, clean_at - shared)
            predictors = np.where(positions % size, own - 1, before) if self.grid.shift else own
            if len(index):
                self.reads.append(
                    Read(example, index, predictors, before if self.grid.causal else own)
                )

    def _ends(self, positions: Indices) -> Indices:
        return (positions // self.grid.block_size + 1) * self.grid.block_size

    def _append(
        self, token_ids: Indices, positions: Indices, *seen: tuple[Indices | int, Indices | int]
    ) -> None:
        spans = np.zeros((len(positions), 3, 2), np.int64)
        for number, (start, end) in enumerate(seen):
            spans[:, number, 0], spans[:, number, 1] = start, end
        self.parts.append((token_ids, positions, spans))
        self.length += len(positions)
