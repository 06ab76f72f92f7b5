"""What the drafter expects, from its noisy rows' logits.

A Markov head makes each guess depend on the token before it, which a tree of drafts learns only as
it grows. So a few candidates are kept, and scored after each token that is likely to precede them.

Shapes: R noisy rows, V vocabulary, C candidates, H hidden size.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_difrl.policy import Policy
from lit_difrl.sampling.unmasking import likeliest

CANDIDATES = 16  # as in kernels/guess.c
UNDRAWN = -1

Candidates = tuple[NDArray[np.int64], NDArray[np.float32]]
"""The candidates [R, C], and their chances [R, 1 + C, C]: alone, then after each token before.
With no Markov head, they are [R, 1, C]."""


@dataclass(frozen=True)
class Guess:
    """The likeliest tokens at one position."""

    tokens: list[int]
    chances: NDArray[np.float32]
    """A row for no token in particular, and then one for each of `before`."""
    before: list[int] = field(default_factory=list)

    def after(self, last: int) -> dict[int, float]:
        row = 1 + self.before.index(last) if last in self.before else 0
        return dict(zip(self.tokens, self.chances[row].tolist(), strict=True))


def score_candidates(policy: Policy, logits: Tensor, drawn: list[int]) -> Candidates:
    """From logits [R, V], and the token in each row's place.

    Where that is UNDRAWN, it is each candidate of the row before in turn.
    """
    chances, ids = likeliest(logits, CANDIDATES)
    chances = chances[:, None]
    if policy.drafter and policy.drafter.config.markov_width:
        known = torch.tensor(drawn, device=ids.device)[:, None]
        corrections = policy.drafter.correction(
            torch.where(known == UNDRAWN, ids.roll(1, 0), known)
        )
        scores = chances.log() + corrections @ policy.head.weight[ids].mT
        # The candidates keep their share: what the head makes of the other tokens is unknown.
        chances = torch.cat([chances, scores.softmax(-1) * chances.sum(-1, keepdim=True)], dim=1)
    return ids.cpu().numpy(), chances.cpu().numpy()


def guesses_from(scores: Candidates, drawn: list[int]) -> list[Guess]:
    candidates, chances = scores[0].tolist(), np.fmax(scores[1], 0)  # a diverged drafter's are NaN
    before = [candidates[row - 1] if x == UNDRAWN else [x] for row, x in enumerate(drawn)]
    return [
        Guess(tokens, own, known[: len(own) - 1])
        for tokens, own, known in zip(candidates, chances, before, strict=True)
    ]
