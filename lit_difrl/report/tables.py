"""The report's figures: a run's headlines, its last scores and where its time goes."""

from __future__ import annotations

from itertools import product
from statistics import fmean

from lit_difrl.display.numbers import FIRST_DRAFT, duration, metric, number
from lit_difrl.report.run import Run, best_point
from lit_difrl.report.sections import PHASES, cost_metric

SCORE_COLUMNS = {
    "accuracy": "Accuracy",
    "standard_error": "Standard error",
    "tokens_per_round": "Tokens a round",
    "tokens_per_forward": "Tokens a forward",
    "length": "Length",
    "truncated": "Truncated",
    "samples": "Samples",
    "seconds": "Seconds",
    "tokens_per_second": "Tokens/s",
}


def headlines(run: Run) -> list[tuple[str, str, str]]:
    """Each has a label, a figure and a remark."""
    accuracy = ("eval/accuracy", "accuracy", "max")
    speed = ("eval/tokens_per_forward", "tokens a forward", "max")
    figures = [accuracy, ("eval/loss", "held-out loss", "min"), (*speed[:2], None)]
    if run.trains_a_drafter:
        figures = [speed, (FIRST_DRAFT, "acceptance at depth 1", None), accuracy]
    tiles = []
    for name, label, mode in figures:
        if points := run.metrics.get(name):
            (first, before), (last, after) = points[0], points[-1]
            step, best = best_point(points, mode, run.metrics) if mode else points[-1]
            change = f"{metric(name, before)} → " * (first != last) + metric(name, after)
            steps = f"step {first:.0f} to {last:.0f}" if first != last else f"at step {last:.0f}"
            tiles.append((label.capitalize(), change, steps * run.trained))
            if step != last:
                tiles.append((f"Best {label}", metric(name, best), f"at step {step:.0f}"))
    for name, label in ("test/accuracy", "Test accuracy"), ("test/loss", "Test loss"):
        if (value := run.latest(name)) is not None:
            tiles.append((label, metric(name, value), ""))
    if not run.trained:
        return tiles
    epochs = run.latest("train/epoch")
    tiles.append(("Steps", number(run.last_step), f"{number(epochs)} epochs" if epochs else ""))
    name, unit = cost_metric([run])
    if hours := run.latest(name):
        evaluating = run.latest(name.replace("cost/", "cost/eval_"))
        remark = f"and {number(evaluating)} evaluating" if evaluating else ""
        tiles.append((f"{unit[0].upper()}{unit[1:]}s", number(hours), remark))
    return tiles


def scores(runs: list[Run]) -> tuple[list[str], list[dict[str, str]]]:
    """The headings of the figures that any run has, and a row for each run, set and decoding."""
    rows = []
    for run, split in product(runs, ("eval", "test")):
        for name, decoding in run.scored(split):
            shown = f"{split}/{name}".removeprefix("eval/")
            row = {"Run": run.name, "Set": shown, "Decoding": decoding}
            for figure, heading in SCORE_COLUMNS.items():
                if (value := run.latest(f"{split}/{name}/{decoding}/{figure}")) is not None:
                    is_error = figure == "standard_error"
                    row[heading] = f"{value:.1%}" if is_error else metric(figure, value)
            rows.append(row)
    return [heading for heading in SCORE_COLUMNS.values() if any(heading in r for r in rows)], rows


def time_shares(run: Run) -> list[tuple[str, float, str]]:
    """Each phase with its share of a step, and its mean length."""
    means = {
        label: fmean(seconds for _, seconds in run.metrics[name])
        for name, label in PHASES.items()
        if name in run.metrics
    }
    total = sum(means.values())
    return [
        (label, mean / total, duration(mean) if mean >= 60 else f"{mean:.2f}s")
        for label, mean in means.items()
        if total > 0
    ]
