"""What the scheduler asks of a way to decode."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lit_difrl.errors import UserError
from lit_difrl.sampling.config import Decoding
from lit_difrl.sampling.sequence import Sequence


class Decoder(Protocol):
    """Advances sequences that have one block size, a round at a time."""

    size: int
    rows_run: int
    """The rows of the latest round."""

    def open(self, slot: int, sequence: Sequence, last_hidden: Tensor | None) -> None:
        """Take on a sequence whose whole blocks, if it has any, are cached."""

    def advance(self, active: dict[int, Sequence]) -> dict[int, int]:
        """Run a round. Returns how many tokens it added, by the slots to which it added any."""

    def unfinished(self, slot: int, sequence: Sequence) -> list[int | None]:
        """The tokens of a block that has been begun, with None where it is still masked."""


def by_decoding(
    sequences: Iterable[Sequence], rows: Iterable[int]
) -> tuple[list[Decoding], list[int]]:
    """The decoding of each run of sequences that share one, and the sum of their rows."""
    runs = groupby(zip(sequences, rows, strict=True), lambda pair: pair[0].request.decoding)
    sums = [(decoding, sum(count for _, count in run)) for decoding, run in runs]
    return [decoding for decoding, _ in sums], [count for _, count in sums]


def require_finite(logprobs: NDArray[np.float32]) -> None:
    if np.isnan(logprobs).any():
        raise UserError(
            "the model's logits are not finite, so its weights are broken or have diverged. "
            "Go back to an earlier checkpoint, with a lower learning rate"
        )
