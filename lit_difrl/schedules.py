"""Values that are a function of the step, which counts from 1: the learning rate, and settings."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Literal

from lit_difrl.bounds import Bounds, Share
from lit_difrl.errors import require, require_types
from lit_difrl.types import Configurable

Steps = Annotated[int, Bounds(0, math.inf, fractions=True)]
_CURVES = {
    "linear": lambda x: x,
    "sin": lambda x: math.sin(math.pi * x / 2),
    "cos": lambda x: 1 - math.cos(math.pi * x / 2),
}


class LRSchedule(Configurable, ABC):
    """Scales the optimizer's learning rate."""

    @abstractmethod
    def __call__(self, step: int, total_steps: int | None) -> float:
        """The factor at this step. `total_steps` is None in an open-ended run."""

    def check(self, total_steps: int | None) -> None:
        """Raise `UserError` if the schedule cannot serve a run of this length."""


class Constant(LRSchedule):
    """A linear warm-up, then the optimizer's own rate.

    Args:
        warmup_steps: The step at which the rate reaches its peak.
    """

    def __init__(self, warmup_steps: Steps = 0) -> None:
        self.warmup_steps = warmup_steps

    def __call__(self, step: int, total_steps: int | None) -> float:
        return min(1.0, step / max(1, self.warmup_steps))


class _Decay(Constant):
    """A linear warm-up, then a decay to a floor.

    Args:
        warmup_steps: The step at which the rate reaches its peak.
        floor: Where the decay ends, as a share of the peak.
    """

    def __init__(self, warmup_steps: Steps = 0, floor: Share = 0.0) -> None:
        super().__init__(warmup_steps)
        self.floor = floor

    def __call__(self, step: int, total_steps: int | None) -> float:
        if total_steps is None or step <= self.warmup_steps:
            return super().__call__(step, total_steps)
        # The steps that are done, so that the last one is not wasted on a rate of 0.
        progress = max(0, step - 1 - self.warmup_steps) / max(1, total_steps - self.warmup_steps)
        return self.floor + (1 - self.floor) * self._left(min(1.0, progress))

    def check(self, total_steps: int | None) -> None:
        advice = "Set trainer.max_steps or trainer.max_epochs, or use Constant"
        message = f"{type(self).__name__} decays over the run, which has no end. {advice}"
        require("model.lr_schedule", (total_steps is not None, message))

    @abstractmethod
    def _left(self, progress: float) -> float: ...


class Cosine(_Decay):
    """A linear warm-up, then half a cosine down to the floor."""

    def _left(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class Linear(_Decay):
    """A linear warm-up, then a straight line down to the floor."""

    def _left(self, progress: float) -> float:
        return 1 - progress


@dataclass
class Ramp:
    """A value that holds at `start`, moves to `end`, and stays there."""

    start: float
    """The value through `hold_steps`."""
    end: float
    """The value once the ramp is over."""
    curve: Literal["linear", "sin", "cos"] = "linear"
    """The ramp's shape: sin moves fastest at first, and cos at the end."""
    hold_steps: Steps = 0
    """The steps before the ramp."""
    ramp_steps: Annotated[int, Bounds(1, math.inf, fractions=True)] | None = None
    """The ramp's length. null: up to the run's last step."""

    def __call__(self, step: int, total_steps: int | None) -> float:
        length = self.ramp_steps or (total_steps or 0) - self.hold_steps
        if step <= self.hold_steps:
            return self.start
        if step >= self.hold_steps + length:
            return self.end
        share = _CURVES[self.curve]((step - self.hold_steps) / length)
        return self.start + (self.end - self.start) * share

    def check(self, name: str, total_steps: int | None) -> None:
        require_types(name, Ramp, vars(self))
        open_ended = self.ramp_steps is None
        require(
            name,
            (
                not open_ended or total_steps is not None,
                "the run has no last step to ramp to. Set ramp_steps or trainer.max_steps",
            ),
            (
                not open_ended or total_steps is None or total_steps > self.hold_steps,
                f"hold_steps ({self.hold_steps}) leaves none of the run's {total_steps} steps "
                "for the ramp. Lower it, or set ramp_steps",
            ),
        )
