"""Which rows each step trains on: a function of the seed and the step, with no state to save."""

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Literal

import numpy as np

from lit_difrl.data.rows import Rows, digest
from lit_difrl.data.source import Stage
from lit_difrl.errors import require
from lit_difrl.types import Batch, Row

Order = Literal["shuffled", "random"]
LONGEST_EPOCH = 10**9  # its order is held in memory, at 8 bytes a row


def steps_in(epochs: float, steps_per_epoch: float) -> int:
    # Rounded first, or 1.1 epochs of 10 steps would be 12 steps.
    return math.ceil(round(epochs * steps_per_epoch, 9))


class Mixture:
    """Several sources as one endless sequence of rows, an epoch after another."""

    def __init__(
        self, sources: Sequence[Rows], order: Order = "shuffled", ordered_epochs: int = 0
    ) -> None:
        self.sources, self._order, self._ordered_epochs = sources, order, ordered_epochs
        self._shares = [max(1, round(len(rows) * (rows.source.repeat or 1))) for rows in sources]
        self._starts = np.cumsum([0, *map(len, sources)])
        self.epoch_size = sum(self._shares)
        require(
            "data",
            (
                self.epoch_size <= max(LONGEST_EPOCH, self._starts[-1]),
                f"repeat makes an epoch of {self.epoch_size:.3g} rows, and the most is "
                f"{LONGEST_EPOCH:.0e}. Lower it, or for a longer run raise trainer.max_epochs",
            ),
        )
        self._epoch = lru_cache(maxsize=2)(self._draw_epoch)

    def row(self, seed: int, stage: int, position: int) -> Row:
        epoch, offset = divmod(position, self.epoch_size)
        index = self._epoch(seed, stage, epoch)[offset]
        source = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self.sources[source][int(index - self._starts[source])]

    def _draw_epoch(self, seed: int, stage: int, epoch: int) -> np.ndarray:
        in_order = epoch < self._ordered_epochs
        with_replacement = self._order == "random" and not in_order
        # NumPy promises that RandomState, unlike Generator, draws the same in every version.
        random = np.random.RandomState([seed % 2**32, stage, epoch])
        parts = []
        for rows, share, start in zip(self.sources, self._shares, self._starts, strict=False):
            copies, rest = divmod(share, len(rows))
            if with_replacement:
                parts.append(start + random.randint(len(rows), size=share))
                continue
            parts.append(start + np.tile(np.arange(len(rows)), copies))
            if rest:
                parts.append(start + np.sort(random.permutation(len(rows))[:rest]))
        indices = np.concatenate(parts)
        return indices if in_order else random.permutation(indices)


class PromptStream:
    """The batches of a run: one mixture without end, or a mixture for each stage."""

    def __init__(
        self,
        mixtures: Sequence[Mixture],
        prompts_per_step: int,
        stages: Sequence[Stage] = (),
        ungraded_domains: Collection[str] = (),
    ) -> None:
        self._mixtures, self._size, self.seed = mixtures, prompts_per_step, 0
        self._ungraded_domains = ungraded_domains
        lengths = [
            stage.steps or max(1, steps_in(stage.epochs or 0, mixture.epoch_size / self._size))
            for stage, mixture in zip(stages, mixtures, strict=False)
        ]
        self.stage_ends = dict(zip((s.name for s in stages), accumulate(lengths), strict=True))
        """The last step of each stage."""
        self.total_steps = sum(lengths) or None
        self.steps_per_epoch = mixtures[0].epoch_size / prompts_per_step
        """With stages, those of the first."""
        self.sources = list({id(rows): rows for m in mixtures for rows in m.sources}.values())
        self.row_count = sum(map(len, self.sources))
        self.fingerprint = digest(rows.fingerprint for m in mixtures for rows in m.sources)

    def epochs_ended(self, step: int) -> int:
        """How many of the steps up to this one end a pass."""
        starts = [0, *self.stage_ends.values()][: len(self._mixtures)]
        taken = np.diff(np.minimum([*starts, step], step)).tolist()
        pairs = zip(taken, self._mixtures, strict=True)
        return sum(min(n, n * self._size // mixture.epoch_size) for n, mixture in pairs)

    def has(self, field: Literal["graders", "response", "chosen"]) -> int:
        """How many of the `row_count` rows have that field. Ungraded domains have no graders."""
        if field == "graders":
            graded = (r.graded_by() & ~r.in_domains(self._ungraded_domains) for r in self.sources)
            return sum(int(mask.sum()) for mask in graded)
        return sum(int(rows.table.index[field].sum()) for rows in self.sources)

    def ungradable(self) -> list[str]:
        """What is wrong with each source that has no graders, unless it is meant to have none."""
        wanted = (r for r in self.sources if not set(r.domains) <= set(self._ungraded_domains))
        return [f"{r.source.name}: {problem}" for r in wanted if (problem := r.why_ungradable())]

    def batch(self, step: int) -> Batch:
        """Steps count from 1. Past the last stage's end, that stage goes on."""
        names, ends = list(self.stage_ends), list(self.stage_ends.values())
        stage = min(bisect_left(ends, step), len(self._mixtures) - 1)
        mixture = self._mixtures[stage]
        stop = (step - (ends[stage - 1] if stage else 0)) * self._size
        start = stop - self._size
        return Batch(
            step=step,
            rows=[mixture.row(self.seed, stage, position) for position in range(start, stop)],
            epoch=stop / mixture.epoch_size,
            ends_epoch=stop // mixture.epoch_size > start // mixture.epoch_size,
            stage=names[stage] if names else None,
        )
