"""Where a run stands, as a live display or as a log line."""

from __future__ import annotations

import logging
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from lit_difrl.display.numbers import FIRST_DRAFT, duration, metric, number
from lit_difrl.report.sections import PHASES

_SHOWN = {
    "train/loss": "loss",
    "rollout/reward": "reward",
    "rollout/tokens_per_round": "tokens/round",
}
_SHOWN_OF_A_DRAFTER = {
    "train/loss": "loss",
    FIRST_DRAFT: "acceptance",
    # Not the rollout's, which is 1 at a batch too large to draft for.
    "eval/tokens_per_forward": "eval tokens/forward",
}
_PHASES = PHASES | {"time/evaluate": "evaluating"}


@dataclass
class Status:
    """A rich renderable. Its fields are set by the run, and read by the thread that draws it."""

    total_steps: int | None = None
    evaluation_interval: int | None = None
    step: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    phase: str | None = None
    started: float = field(default_factory=time.monotonic)
    evaluation_seconds: float = 0.0
    recent: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=8))
    """The seconds and the response tokens of the last few steps."""

    def seconds_left(self) -> float | None:
        """At the recent pace, with the evaluations still to come."""
        if self.total_steps is None or not (recent := list(self.recent)):
            return None
        steps = max(0, self.total_steps - self.step)
        every = self.evaluation_interval or self.total_steps
        evaluations = math.ceil(self.total_steps / every) - self.step // every if steps else 0
        pace = fmean(seconds for seconds, _ in recent)
        return steps * pace + evaluations * self.evaluation_seconds

    def line(self) -> str:
        return " | ".join([self.position(), *self._figures(), *self._time_left()])

    def position(self) -> str:
        return f"step {self.step}" + (f"/{self.total_steps}" if self.total_steps else "")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        times = [duration(time.monotonic() - self.started), *self._time_left()]
        row = Table.grid(padding=(0, 2))
        row.add_column(width=10, no_wrap=True)
        phase = _PHASES.get(f"time/{self.phase}", "working")
        cells: list[RenderableType] = [Text(phase, "bold cyan")]
        if self.total_steps:
            width = max(5, min(40, options.max_width - 50))
            cells.append(ProgressBar(self.total_steps, self.step, width, complete_style="cyan"))
        row.add_row(*cells, Text(self.position()), Text(", ".join(times), "dim"))
        yield row
        yield Text("   ".join(self._figures()), no_wrap=True, overflow="ellipsis")

    def _figures(self) -> list[str]:
        metrics = dict(self.metrics)
        parts = [f"epoch {metrics['train/epoch']:.2f}"] if "train/epoch" in metrics else []
        if metrics.get("train/updates") == 0:
            metrics.pop("train/loss", None)  # it is an earlier step's
            parts.append("no update")
        shown = _SHOWN_OF_A_DRAFTER if FIRST_DRAFT in metrics else _SHOWN
        parts += [f"{shown[key]} {metric(key, metrics[key])}" for key in shown if key in metrics]
        if self.recent:
            seconds, tokens = self.recent[-1]
            parts.append(f"{number(tokens / seconds)} tokens/s")
        return parts

    def _time_left(self) -> list[str]:
        left = self.seconds_left()
        return [f"{duration(left)} left"] if left else []


@contextmanager
def shown_live(console: Console, draw: Callable[[], RenderableType]) -> Iterator[None]:
    """Keep `draw()` at the bottom of the terminal, with prints and log records above it."""
    before = sys.stderr
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = [
        handler
        for logger in loggers
        for handler in getattr(logger, "handlers", ())
        if type(handler) is logging.StreamHandler and handler.stream is before
    ]
    with Live(
        get_renderable=draw,
        console=console,
        transient=True,
        refresh_per_second=3,
        redirect_stderr=before.isatty(),
    ):
        try:
            for handler in handlers:
                handler.setStream(sys.stderr)
            yield
        finally:
            for handler in handlers:
                handler.setStream(before)
