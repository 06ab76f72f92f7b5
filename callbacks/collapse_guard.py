"""Keeps degenerate responses out of the update, and stops a run that has collapsed."""

import logging
from typing import Any

from lightning.pytorch import Trainer

from lit_difrl.callbacks import StepCallback
from lit_difrl.health import is_repetitive
from lit_difrl.module import DiffusionRL
from lit_difrl.types import Sample


class CollapseGuard(StepCallback):
    """Drops empty and repetitive responses, and stops when they keep outnumbering the rest.

    Args:
        max_share: A step is bad if more than this share of its responses are dropped.
        patience: Stop after this many bad steps in a row.
    """

    def __init__(self, max_share: float = 0.5, patience: int = 5) -> None:
        self.max_share, self.patience = max_share, patience
        self.bad_steps = 0

    def on_grading_end(self, trainer: Trainer, module: DiffusionRL, samples: list[Sample]) -> None:
        sampled = [s for s in samples if s.origin == "rollout" and not s.dropped]
        bad = [s for s in sampled if not s.trajectory.text.strip() or is_repetitive(s.trajectory)]
        for sample in bad:
            sample.dropped = True
        self._is_bad = len(bad) > self.max_share * len(sampled)

    def on_train_batch_end(self, trainer: Trainer, module: DiffusionRL, *_: Any) -> None:
        # Counted only now, since a signal can abandon a step.
        self.bad_steps = self.bad_steps + 1 if self._is_bad else 0
        module.record({"guard/bad_steps": self.bad_steps})
        if self.bad_steps >= self.patience:
            trainer.should_stop = True
            if trainer.is_global_zero:
                logging.warning("Stopping: responses were degenerate for %d steps.", self.bad_steps)

    def state_dict(self) -> dict[str, int]:
        return {"bad_steps": self.bad_steps}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.bad_steps = state_dict["bad_steps"]
