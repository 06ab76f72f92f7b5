"""The geometry of a chart. The template draws it as SVG, which shows with scripts off too.

Drawn here, because plotting libraries add seconds to each evaluation or megabytes to the page, and
the light ones hang on a nearly constant curve or fail on a diverged one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from lit_difrl.display.numbers import number
from lit_difrl.runs.files import Points

WIDTH, HEIGHT = 400, 224
LEFT, RIGHT, TOP, BOTTOM = 46, 384, 12, 186
MOST_POINTS = 300
COLOURS = 8
CHARACTER = 6
"""About the width of one, in a note."""


@dataclass(frozen=True, eq=False)
class Series:
    label: str
    points: Points
    style: int = 0
    """Picks the colour, and past the last colour a dashed line."""
    notes: tuple[str, ...] = ()
    """A name for each point."""
    spread: tuple[float, ...] = ()
    """Each point's standard deviation over seeds."""
    faint: bool = False
    """One seed, past the end of its group's mean."""


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    low: float
    high: float
    start: float
    end: float
    percent: bool = False

    def place(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def tick(self, value: float) -> str:
        if self.percent:
            return f"{100 * value:.6g}%"
        if 1e4 <= abs(value) < 1e9:
            return f"{value / 1e3:g}k" if abs(value) < 1e6 else f"{value / 1e6:g}M"
        if value and max(-self.low, self.high) <= 1e-3:  # one notation for the whole axis
            mantissa, exponent = f"{value:.5e}".split("e")
            return f"{float(mantissa):g}e{int(exponent)}"
        return f"{value:g}".replace("e+0", "e")

    def text(self, value: float) -> str:
        return f"{value:.1%}" if self.percent else number(value)


@dataclass(frozen=True)
class Chart:
    title: str
    series: list[Series]
    x_label: str = "step"
    percent: bool = False
    caption: str = ""

    @cached_property
    def x(self) -> Axis:
        values = [x for series in self.series for x, _ in series.points]
        low, high = min(values), max(values)
        if 0 < low == high:
            low, high = 0, 2 * high
        if self.x_label == "step":
            high = max(high, low + 1)
            ticks = [t for t in nice_ticks(low, high, least_gap=1) if low <= t <= high]
            return Axis(ticks, low, high, LEFT, RIGHT)
        ticks = nice_ticks(low, high)
        return Axis(ticks, ticks[0], ticks[-1], LEFT, RIGHT)

    @cached_property
    def y(self) -> Axis:
        values = [y for series in self.series for _, y in series.points + self.band(series)]
        low, high = min(values), max(values)
        # Start at zero unless that would flatten the curve.
        if low >= 0 and (low <= 0.6 * high or low == high):
            low = 0
        ticks = nice_ticks(low, high)
        return Axis(ticks, ticks[0], ticks[-1], BOTTOM, TOP, self.percent)

    def path(self, points: Points) -> Points:
        return [(self.x.place(x), self.y.place(y)) for x, y in points]

    def band(self, series: Series) -> Points:
        """Out along the mean plus its spread, and back along the mean less it."""
        pairs = list(zip(series.points, series.spread, strict=False))
        edge = [(x, y + s) for (x, y), s in pairs] + [(x, y - s) for (x, y), s in pairs[::-1]]
        return [(x, min(1, max(0, y))) for x, y in edge] if self.percent else edge

    def readings(self, series: Series) -> list[list[str]]:
        """What hovering over each point says."""
        readings = [[self.x.text(x), self.y.text(y)] for x, y in series.points]
        for reading, spread in zip(readings, series.spread, strict=False):
            reading[1] += f" ± {self.y.text(spread).removesuffix('%')}"
        for reading, note in zip(readings, series.notes, strict=False):
            reading.append(note)
        return readings

    @cached_property
    def placed_notes(self) -> dict[Series, list[tuple[float, float, str]]]:
        """The x, y and text of each note that has room. Hovering shows the others."""
        placed: dict[Series, list] = {series: [] for series in self.series}
        taken: list[tuple[float, float, float]] = []
        for series in self.series:
            for (x, y), note in zip(self.path(series.points), series.notes, strict=False):
                width = CHARACTER * len(note)
                left = max(LEFT, min(x - width / 2, WIDTH - width))
                for line in (y - 8, y + 16):
                    near = [(a, b) for a, b, other in taken if abs(other - line) < 11]
                    if 9 < line < BOTTOM and all(left > b or left + width < a for a, b in near):
                        taken.append((left, left + width, line))
                        placed[series].append((left + width / 2, line, note))
                        break
        return placed


def nice_ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Up to about six round values that enclose the range."""
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-30):
        low, high = (low - abs(low) / 2, low + abs(low) / 2) if abs(low) > 1e-30 else (0, 1)
    rough = high / 5 - low / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = max(least_gap, next(n * unit for n in (1, 2, 5, 10, 20) if n * unit >= rough * 0.999))
    first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
    return [float(f"{n * gap:.12g}") for n in range(first, last + 1)]


def thinned(points: Points, keep_peaks: bool = False) -> Points:
    """About `MOST_POINTS` at most: the two ends, and the mean or peak of each bucket between."""
    if len(points) <= MOST_POINTS:
        return points
    inner, size = points[1:-1], math.ceil(len(points) / MOST_POINTS)
    buckets = [inner[start : start + size] for start in range(0, len(inner), size)]
    if keep_peaks:
        middle = [max(bucket, key=lambda point: point[1]) for bucket in buckets]
    else:
        middle = [(s[len(s) // 2][0], fmean([y for _, y in s])) for s in buckets]
    return [points[0], *middle, points[-1]]
