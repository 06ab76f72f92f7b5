"""Continuous batching: which sequences are being decoded, within the cache's budget."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import groupby

import numpy as np
import torch

from lit_difrl.sampling.cache import write
from lit_difrl.sampling.decoder import Decoder
from lit_difrl.sampling.prefill import Prefix, prefill
from lit_difrl.sampling.sequence import Sequence
from lit_difrl.types import Trajectory


class Scheduler:
    """Refills free slots from the queue, and sends the newest sequence back when pages run out.

    A sequence that is sent back keeps its finished blocks and redoes the current one. Draws are
    stateless, so its response does not change.
    """

    def __init__(self, sequences: Iterable[Sequence], decoder: Decoder, prefill_tokens: int):
        self.waiting = deque(sequences)
        self.active: dict[int, Sequence] = {}
        """By slot, oldest first."""
        self.decoder, self.cache, self.prefill_tokens = decoder, decoder.cache, prefill_tokens
        self.free_slots = list(reversed(range(len(decoder.start))))
        self.prefixes: dict[tuple[int, ...], Prefix] = {}
        self.to_copy: dict[int, Prefix] = {}
        """By slot, the prefixes that have yet to enter the cache."""

    def admit(self) -> None:
        """Start waiting sequences while there are slots and pages for them."""
        while self.waiting and self.free_slots:
            sequence = self.waiting[0]
            context = self._context(sequence)
            tokens = len(context) + self.decoder.size
            # Leave each running sequence a page to grow into, or it would soon be sent back.
            if self.cache.pages_for(tokens) + len(self.active) > self.cache.free:
                break
            prefix = self._prefix(sequence, context) if context else None
            slot = self.free_slots.pop()
            self.active[slot] = self.waiting.popleft()
            self.cache.reserve(slot, tokens)
            if prefix:
                self.to_copy[slot] = prefix
            given = sequence.known[len(context) :]
            first_round = max(sequence.rounds, default=-1) + 1
            self.decoder.open(slot, len(context), given, first_round, sequence.request.key)
        self._copy_in()
        if not self.waiting:
            self.prefixes = {}

    def collect(self) -> list[tuple[int, Trajectory]]:
        """Take in the blocks that the last round finished; return the responses that ended."""
        decoder = self.decoder
        done = decoder.masked.sum(axis=1) == 0
        ended, growing = {}, []
        for slot in (slot for slot in self.active if done[slot]):
            sequence = self.active[slot]
            given = max(0, len(sequence.request.prompt_ids) - int(decoder.start[slot]))
            sequence.token_ids += decoder.tokens[slot, given:].tolist()
            sequence.rounds += decoder.rounds[slot, given:].tolist()
            sequence.logprobs += decoder.logprobs[slot, given:].tolist()
            new = decoder.size - given
            if trajectory := sequence.ending(new, decoder.policy, decoder.decoding.stop):
                ended[slot] = (sequence.index, trajectory)
            else:
                growing.append(slot)
        for slot in ended:
            self._vacate(slot)
        for slot in growing:
            self._grow(slot)
        return list(ended.values())

    def _context(self, sequence: Sequence) -> tuple[int, ...]:
        known = sequence.known
        return tuple(known[: len(known) - len(known) % self.decoder.size])

    def _prefix(self, sequence: Sequence, context: tuple[int, ...]) -> Prefix:
        if sequence.token_ids:  # it was sent back, and the prompts read ahead are still needed
            self._copy_in()
            return prefill(self.decoder.policy, [context], self.decoder.size)[context]
        if context not in self.prefixes:
            self._copy_in()
            self._prefill_ahead()
        return self.prefixes[context]

    def _prefill_ahead(self) -> None:
        """Read the next prompts in the queue together, which costs less than one at a time."""
        self.prefixes = {}
        contexts: dict[tuple[int, ...], None] = {}
        tokens, slots = 0, len(self.decoder.start)
        for sequence in self.waiting:
            context = self._context(sequence)
            if context and context not in contexts:
                tokens += len(context)
                if contexts and (tokens > self.prefill_tokens or len(contexts) == slots):
                    break
                contexts[context] = None
        self.prefixes = prefill(self.decoder.policy, list(contexts), self.decoder.size)

    def _copy_in(self) -> None:
        """Write the prefixes to the cache: in each layer, all that were read together at once."""
        cache, prefixes, self.to_copy = self.cache, self.to_copy, {}
        for _, together in groupby(prefixes.items(), lambda item: id(item[1].layers)):
            cells, rows = [], []
            for slot, prefix in together:
                cells.append(cache.locate(np.array(slot), np.arange(len(prefix.rows))))
                rows.append(prefix.rows)
                self.decoder.step.last_hidden[slot] = prefix.last_hidden
            target, source = (
                torch.from_numpy(np.concatenate(x)).to(cache.device) for x in (cells, rows)
            )
            where = cache.split(target)
            for layer, (key, value) in enumerate(prefix.layers):
                write(cache.keys[layer], *where, key.index_select(0, source))
                write(cache.values[layer], *where, value.index_select(0, source))

    def _grow(self, slot: int) -> None:
        tokens = int(self.decoder.start[slot]) + 2 * self.decoder.size
        while slot in self.active and not self.cache.reserve(slot, tokens):
            newest = next(reversed(self.active))
            self.waiting.appendleft(self.active[newest])
            self._vacate(newest)
        if slot in self.active:
            self.decoder.next_block(slot)

    def _vacate(self, slot: int) -> None:
        self.cache.release(slot)
        del self.active[slot]
        self.free_slots.append(slot)
