"""Autoregressive decoding: a round runs each sequence's last token, and any drafts after it.

A draw is a hash of its position, so the token that the model samples after a prefix is fixed.
Drafts are kept for as long as they equal the draws, and the first draw that differs is kept too.
The response is therefore that of plain decoding, which is the case of no drafts.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_difrl import draws
from lit_difrl.sampling.config import Decoding
from lit_difrl.sampling.decoder import by_decoding, require_finite
from lit_difrl.sampling.drafts import Tree, grow, noisy_worths, spelled
from lit_difrl.sampling.guessing import UNDRAWN, Guess
from lit_difrl.sampling.runner import ForwardInput, Logits, ModelRunner
from lit_difrl.sampling.sequence import Sequence
from lit_difrl.sampling.unmasking import draw


@dataclass
class _Slot:
    last_hidden: Tensor | None
    """Of a sequence that has just been read, which needs no forward for its next token."""
    text: str | None
    """For lookup."""
    noisy: int
    guesses: list[Guess] = field(default_factory=list)
    confidence: float = 0.4
    """A running mean of the chance that the drafter gives its first guess."""

    def follow(self, added: list[int], guesses: list[Guess]) -> None:
        self.last_hidden, self.guesses = None, guesses
        self.text = self.text and self.text + spelled(added)
        if guesses:
            self.confidence += (max(guesses[0].after(added[-1]).values()) - self.confidence) / 8


class Verifier:
    """Decodes blocks of one token under `shift`, within a `budget` of rows a forward."""

    size = 1

    def __init__(self, runner: ModelRunner, budget: int) -> None:
        self.runner, self.budget, self.rows_run = runner, budget, 0
        self.drafter = runner.policy.drafter
        self.slots: dict[int, _Slot] = {}

    def open(self, slot: int, sequence: Sequence, last_hidden: Tensor | None) -> None:
        source = sequence.request.decoding.drafts_from(self.drafter is not None)
        text = spelled(sequence.known) if source in ("lookup", "both") else None
        noisy = self.drafter.config.tokens if self.drafter and source in ("model", "both") else 0
        self.slots[slot] = _Slot(last_hidden, text, noisy)

    def unfinished(self, slot: int, sequence: Sequence) -> list[int | None]:
        return []

    def advance(self, active: dict[int, Sequence]) -> dict[int, int]:
        read = {s: h[None] for s in active if (h := self.slots[s].last_hidden) is not None}
        share = max(1, self.budget // len(active))
        trees = {s: self._tree(s, active[s], share) for s in active if s not in read}
        self.rows_run = sum(tree.size for tree in trees.values())
        hidden = [*read.values(), *([self._forward(trees, active)] if trees else [])]
        trees = {slot: Tree([0]) for slot in read} | trees
        decodings, counts = by_decoding(
            (active[slot] for slot in trees), (len(tree.tokens) for tree in trees.values())
        )
        joined = torch.cat(hidden)
        logits = self.runner.logits(joined, [*counts, len(joined) - sum(counts)])
        tokens, logprobs = self._draw(logits, decodings, _uniforms(trees, active))

        paths, new, row = {}, {}, 0
        for slot, tree in trees.items():
            paths[slot] = tree.accepted(tokens[row : row + len(tree.tokens)])
            new[slot] = [row + at for at in paths[slot]]
            row += len(tree.tokens)
        ends = {slot: (paths[slot][-1], tokens[rows[-1]]) for slot, rows in new.items()}
        guesses = self._guess(logits, trees, ends)
        self._keep(paths, active)

        # Nothing may fail from here on: the scheduler must hear of each token, lest it miss a stop.
        for slot, rows in new.items():
            sequence, added = active[slot], [tokens[row] for row in rows]
            sequence.rounds += [sequence.next_round] * len(rows)
            sequence.token_ids += added
            sequence.logprobs += [logprobs[row] for row in rows]
            sequence.forwards += slot not in read
            self.slots[slot].follow(added, guesses.get(slot, []))
        return {slot: len(rows) for slot, rows in new.items()}

    def _keep(self, paths: dict[int, list[int]], active: dict[int, Sequence]) -> None:
        """Move accepted drafts to their own places in the cache. The rest will be overwritten."""
        moves = [
            (slot, active[slot].length - 1, at, to)
            for slot, path in paths.items()
            for to, at in enumerate(path)
            if at != to
        ]
        if moves:
            (slots, starts, source, target), cache = np.array(moves).T, self.runner.cache
            cache.copy(cache.locate(slots, starts + source), cache.locate(slots, starts + target))

    def _tree(self, slot: int, sequence: Sequence, share: int) -> Tree:
        state, request = self.slots[slot], sequence.request
        rows, last = (
            min(sequence.rows, request.decoding.draft_rows or share),
            sequence.token_ids[-1],
        )
        if rows == 1:
            return Tree([last])
        left = request.limit - len(sequence.token_ids)
        noisy = noisy_worths(state.confidence, state.noisy)
        return grow(last, state.text, state.guesses, noisy, rows, left)

    def _forward(self, trees: dict[int, Tree], active: dict[int, Sequence]) -> Tensor:
        """The hidden states of every tree's clean rows, and then of every tree's noisy rows."""
        counts = np.array([tree.size for tree in trees.values()])
        size = int(counts.max())
        if self.runner.static:
            size = 1 << (size - 1).bit_length()
        layout = np.array([self._lay_out(tree, size) for tree in trees.values()])
        token_ids, offsets, unseen, depths = layout.transpose(2, 0, 1).copy()
        starts = np.array([active[slot].length - 1 for slot in trees])
        positions, noisy = starts[:, None] + offsets, depths > 0
        if self.drafter and not self.drafter.config.bidirectional and noisy.any():
            keys = np.array([active[slot].request.key for slot in trees], np.uint64)
            token_ids = np.where(noisy, self.drafter.noise(keys[:, None], positions), token_ids)
        rows = ForwardInput(
            np.fromiter(trees, np.int64),
            *(token_ids, positions, starts, counts, unseen),
            depths if noisy.any() else None,
        )
        clean = (np.arange(size) < counts[:, None]) & ~noisy
        order = np.concatenate([np.flatnonzero(clean), np.flatnonzero(noisy)])
        return self.runner.forward(rows).flatten(0, 1)[self.runner.on_device(order)]

    def _lay_out(self, tree: Tree, size: int) -> list[tuple[int, int, int, int]]:
        """Each row's token, distance from the first, unseen rows and depth as a noisy row."""
        count = tree.size

        def unseen(seen: list[int]) -> int:
            return (1 << count) - 1 - sum(1 << count - 1 - row for row in seen)

        pairs = zip(tree.tokens, tree.paths, strict=True)
        rows = [(token, len(path) - 1, unseen(path), 0) for token, path in pairs]
        for anchor, width in tree.noisy.items():
            assert self.drafter is not None
            path, own = tree.paths[anchor], list(range(len(rows), len(rows) + width))
            for depth in range(1, width + 1):
                seen = own if self.drafter.config.bidirectional else own[:depth]
                rows.append((0, len(path) - 1 + depth, unseen(path + seen), depth))
        return rows + [(0, 0, 0, 0)] * (size - count)

    def _draw(
        self, logits: Logits, decodings: list[Decoding], uniforms: NDArray[np.float32]
    ) -> tuple[list[int], list[float]]:
        """The draw after each clean row, and its log-probability. Noisy rows stay unread."""
        drawn, on_device = [], self.runner.on_device(uniforms)
        for group, rows, some in logits:
            tokens, logprobs, _ = draw(some, on_device[rows], decodings[group])
            drawn.append(torch.stack([tokens.float(), logprobs]))
            if rows.stop == len(uniforms):
                break
        ids, values = torch.cat(drawn, dim=1).cpu().numpy()
        require_finite(values)
        return ids.astype(np.int64).tolist(), values.tolist()

    def _guess(
        self, logits: Logits, trees: dict[int, Tree], ends: dict[int, tuple[int, int]]
    ) -> dict[int, list[Guess]]:
        """From the noisy rows behind each slot's end: its last accepted row, and the draw there."""
        useful, first = {}, sum(len(tree.tokens) for tree in trees.values())
        for slot, tree in trees.items():
            for anchor, count in tree.noisy.items():
                if anchor == ends[slot][0]:
                    useful[slot] = range(first, first + count)
                first += count
        if not useful:
            return {}
        parts = [
            some[max(0, own.start - rows.start) : own.stop - rows.start]
            for _, rows, some in logits
            for own in useful.values()
            if own.start < rows.stop and rows.start < own.stop
        ]
        drawn = [
            ends[slot][1] if row == own.start else UNDRAWN
            for slot, own in useful.items()
            for row in own
        ]
        guesses = iter(self.runner.guesses(torch.cat(parts), drawn))
        return {slot: [next(guesses) for _ in own] for slot, own in useful.items()}


def _uniforms(trees: dict[int, Tree], active: dict[int, Sequence]) -> NDArray[np.float32]:
    """For each clean row, the draws of the token after it: those of plain decoding's round."""
    coordinates = [
        (active[slot].request.key, active[slot].length + depth, len(active[slot].token_ids) + depth)
        for slot, tree in trees.items()
        for depth in (len(path) - 1 for path in tree.paths)
    ]
    keys, positions, rounds = np.array(coordinates, np.uint64).T[..., None]
    return draws.uniform(keys, positions, rounds, [0, 1])
