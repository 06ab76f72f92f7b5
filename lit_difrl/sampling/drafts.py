"""Which rows one sequence's next forward runs: a tree of drafts, and noisy rows behind some.

With the last token `a`, drafts `b c` and `x`, and noisy rows `_`, six rows may be spent so:

    a ── b ── c       A row sees the cache and its own ancestors. If the model draws b after a,
    │    └─ _         but not c after b, the round gives b and that draw, and the noisy row behind
    ├─ x              b has the guesses for the next round.
    └─ _

A row is worth the tokens that it is expected to add, and the most valuable rows are taken. None
of this can change a response, only how soon it is finished.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

Guesses = list[dict[int, float]]
"""For each depth, the drafter's likeliest tokens and their probabilities."""

# By the length of a match, the chance that the text goes on as it did then.
LOOKUP_CHANCES = {8: 0.85, 5: 0.7, 3: 0.55, 2: 0.4, 1: 0.2}
# What the first noisy row adds to the next round, in tokens. Each further one adds less.
NOISY_WORTH, NOISY_DECAY = 0.5, 0.5
LEAST_WORTH = 0.02


@dataclass
class Tree:
    """Clean rows, each after its parent. The first is the sequence's last token."""

    tokens: list[int]
    paths: list[list[int]] = field(default_factory=lambda: [[0]])
    """For each, its ancestors and itself."""
    children: dict[tuple[int, int], int] = field(default_factory=dict)
    """The row that holds a token after a row."""
    noisy: dict[int, int] = field(default_factory=dict)
    """How many noisy rows follow a row."""

    @property
    def size(self) -> int:
        return len(self.tokens) + sum(self.noisy.values())


def spelled(token_ids: list[int]) -> str:
    """A character for each token, so that `str.rfind` can search them."""
    return "".join(map(chr, token_ids))


def look_up(text: str) -> dict[int, float]:
    """The token that followed the latest of the longest earlier matches of the text's end."""
    found: dict[int, float] = {}
    for length, chance in reversed(LOOKUP_CHANCES.items()):
        place = text.rfind(text[-length:], 0, len(text) - 1)
        if place < 0:
            break
        found = {ord(text[place + length]): chance}
    return found


def grow(last: int, text: str | None, guesses: Guesses, noisy: int, rows: int, left: int) -> Tree:
    """The most valuable tree of at most `rows` rows.

    Args:
        last: The sequence's last token.
        text: The whole sequence, `spelled`; None for no lookup.
        guesses: At the tokens after `last`.
        noisy: The most noisy rows behind one clean row.
        rows: The budget.
        left: The tokens that the response may still take. No row reaches beyond them.
    """
    tree, texts = Tree([last]), [text]
    reached, ending = [1.0], [1.0]  # the chances that the round accepts a row, and ends there
    drafts: list[tuple[float, int, int]] = []

    def offer(row: int) -> None:
        depth, before = len(tree.paths[row]), texts[row]
        chances = dict(guesses[depth - 1]) if depth <= len(guesses) else {}
        for token, chance in (look_up(before) if before else {}).items():
            chances = {other: p * (1 - chance) for other, p in chances.items()} | {
                token: chance + (1 - chance) * chances.get(token, 0.0)
            }
        for token, chance in chances.items() if depth < left else ():
            heapq.heappush(drafts, (-reached[row] * chance, row, token))

    def noisy_worth(row: int) -> float:
        count = tree.noisy.get(row, 0)
        useful = count < min(noisy, left - len(tree.paths[row]) - 1)
        return ending[row] * NOISY_WORTH * NOISY_DECAY**count * useful

    offer(0)
    for _ in range(rows - 1):
        anchor = max(range(len(ending)), key=noisy_worth)
        draft_worth = -drafts[0][0] if drafts else 0.0
        if max(draft_worth, noisy_worth(anchor)) < LEAST_WORTH:
            break
        if noisy_worth(anchor) > draft_worth:
            tree.noisy[anchor] = tree.noisy.get(anchor, 0) + 1
            continue
        _, parent, token = heapq.heappop(drafts)
        row = tree.children[parent, token] = len(tree.tokens)
        tree.tokens.append(token)
        tree.paths.append([*tree.paths[parent], row])
        texts.append(text and f"{texts[parent]}{chr(token)}")
        reached.append(draft_worth)
        ending.append(draft_worth)
        ending[parent] -= draft_worth
        offer(row)
    return tree
