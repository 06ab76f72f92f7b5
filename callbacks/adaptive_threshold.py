"""Unmasks more tokens a round for as long as the model stays accurate."""

from statistics import fmean
from typing import Any

from lightning.pytorch import Trainer

from lit_difrl.callbacks import StepCallback
from lit_difrl.module import DiffusionRL
from lit_difrl.types import Sample


class AdaptiveThreshold(StepCallback):
    """Lowers the rollout's threshold after an accurate step, and raises it after any other.

    Args:
        target: The rollout accuracy to hold.
        change: How far the threshold moves in a step.
        lowest: The least threshold.
        highest: The greatest, and the first step's.
    """

    def __init__(
        self, target: float = 0.8, change: float = 0.02, lowest: float = 0.5, highest: float = 0.9
    ) -> None:
        self.target, self.change, self.lowest, self.highest = target, change, lowest, highest
        self.threshold = highest

    def on_train_batch_start(self, trainer: Trainer, module: DiffusionRL, *_: Any) -> None:
        module.rollout.threshold = self._next = self.threshold

    def on_grading_end(self, trainer: Trainer, module: DiffusionRL, samples: list[Sample]) -> None:
        # Every rank sees all the samples here, so they all make the same change.
        if verdicts := [s.grade.correct for s in samples if s.grade.correct is not None]:
            change = -self.change if fmean(verdicts) >= self.target else self.change
            self._next = min(max(self.threshold + change, self.lowest), self.highest)

    def on_train_batch_end(self, *_: Any) -> None:
        self.threshold = self._next  # only now, since a signal can abandon a step

    def state_dict(self) -> dict[str, float]:
        return {"threshold": self.threshold}

    def load_state_dict(self, state_dict: dict[str, float]) -> None:
        self.threshold = state_dict["threshold"]
