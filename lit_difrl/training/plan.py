"""Which examples go into which update, and onto which rank. Every rank works out the same."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lit_difrl import draws
from lit_difrl.training.example import Example


@dataclass(frozen=True)
class Minibatch:
    """One update's examples."""

    everyone: list[Example]
    own: list[Example]


def plan_updates(
    examples: Sequence[Example], sequences: int | None, key: int, rank: int, ranks: int
) -> list[Minibatch]:
    """The fewest updates of at most `sequences` sequences, as equal in size as they can be."""
    units = _shuffled_units(examples, key)
    count = -(-len(units) // (sequences or len(units) or 1))
    updates = [units[len(units) * n // count : len(units) * (n + 1) // count] for n in range(count)]
    return [Minibatch(sum(update, []), sum(balance(update, ranks)[rank], [])) for update in updates]


def balance(units: list[list[Example]], ranks: int) -> list[list[list[Example]]]:
    """Deal the longest first, each to the rank with the fewest tokens so far."""
    shares: list[list[list[Example]]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for unit in sorted(units, key=_tokens, reverse=True):
        load, rank = loads[0]
        shares[rank].append(unit)
        heapq.heapreplace(loads, (load + _tokens(unit), rank))
    return shares


def _shuffled_units(examples: Sequence[Example], key: int) -> list[list[Example]]:
    """The examples of each sample or preference pair. A prompt's samples stay side by side, so
    that they share its tokens and their advantages cancel within an update."""
    units: dict[tuple[int, int, str], list[Example]] = {}
    for example in examples:
        sample = example.sample
        origin = "chosen" if sample.origin == "rejected" else sample.origin
        units.setdefault((sample.slot, sample.index, origin), []).append(example)
    names = sorted(units)
    noise = draws.uniform(key, np.array([slot for slot, _, _ in names], np.int64))
    return [units[names[place]] for place in noise.argsort(stable=True)]


def _tokens(unit: list[Example]) -> int:
    return sum(int(e.states.positions.max()) + e.states.masked.size for e in unit)
