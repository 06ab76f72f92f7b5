"""A chart's lines: each group's mean and spread, against steps or against what they cost."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean, stdev

from lit_difrl.report.charts import Chart, Series, thinned
from lit_difrl.report.groups import Group
from lit_difrl.report.run import Run
from lit_difrl.runs.files import Points

AXES = {
    "step": "step",
    "sampled_tokens": "sampled token",
    "trained_tokens": "trained token",
    "gpu_hours": "GPU hour",
    "device_hours": "device hour",
}
"""Each one's unit. All but the first are metrics under `cost/`."""

Curve = tuple[Group, str, str | Callable[[Run], Points]]
"""Whose it is, its label, and its metric or what gives a run's points."""


@dataclass(frozen=True)
class Plotter:
    groups: list[Group]
    x: str = "step"

    def chart(self, title: str, lines: Iterable[Curve], caption: str, percent: bool) -> Chart:
        """Where each group has one line, it keeps its own colour from chart to chart."""
        series = []
        for place, (group, label, source) in enumerate(lines):
            curves = [
                run.curve(source) if isinstance(source, str) else source(run) for run in group.runs
            ]
            style = place if label else self.groups.index(group)
            peaks = isinstance(source, str) and "grad_norm" in source
            series += self._series(group, curves, self.label(group, label), style, peaks)
        x_label = AXES[self.x] + "s" * (self.x != "step")
        return Chart(title, [own for own in series if own.points], x_label, percent, caption)

    def label(self, group: Group, label: str) -> str:
        return label if len(self.groups) == 1 else ": ".join(filter(None, [group.name, label]))

    def _series(
        self, group: Group, curves: list[Points], label: str, style: int, peaks: bool
    ) -> list[Series]:
        """The mean has only steps that every seed has, or it would jump where one of them ends."""
        if self.x != "step" and not all(run.latest(f"cost/{self.x}") for run in group.runs):
            return []
        by_step = [dict(curve) for curve in curves]
        steps = sorted(set(by_step[0]).intersection(*by_step))
        means = thinned([(step, fmean([own[step] for own in by_step])) for step in steps], peaks)
        spread = [stdev(own[step] for own in by_step) for step, _ in means if len(curves) > 1]
        found = [Series(label, self._placed(means, group.runs), style, spread=tuple(spread))]
        for run, curve in zip(group.runs, curves, strict=True):
            rest = [point for point in curve if not steps or point[0] >= steps[-1]]
            if len(rest) > bool(steps):
                points = self._placed(thinned(rest, peaks), [run])
                found.append(Series(run.name, points, style, faint=True))
        return found

    def _placed(self, points: Points, runs: list[Run]) -> Points:
        """`points` with each step replaced by the mean of what the runs had spent by then."""
        if self.x == "step":
            return points
        costs = [run.metrics[f"cost/{self.x}"] for run in runs]
        return [(fmean(_spent(cost, step) for cost in costs), value) for step, value in points]


def _spent(cost: Points, step: float) -> float:
    place = bisect_right(cost, step, key=lambda point: point[0])
    return cost[place - 1][1] if place else 0.0
