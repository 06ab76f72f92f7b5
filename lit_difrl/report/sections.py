"""Which charts a report has, and what goes into each."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable

from lit_difrl.display.numbers import ACCEPTANCE, is_share
from lit_difrl.report.charts import Chart, Series, thinned
from lit_difrl.report.run import Run
from lit_difrl.runs.files import Points

PHASES = {"time/rollout": "sampling", "time/grade": "grading", "time/update": "updating"}
_HELD_OUT = {
    "Held-out loss": ["eval/loss"],
    "Held-out preference accuracy": ["eval/preference_accuracy"],
}
_TRAINING = {
    "Loss": ["train/loss"],
    "Reward": ["rollout/reward"],
    "Response length, in tokens": ["rollout/length"],
    "Tokens a round": ["rollout/tokens_per_round"],
    "Tokens a forward": ["rollout/tokens_per_forward"],
    "Gradient norm": ["train/grad_norm"],
    "Signs of a collapse": ["rollout/truncated", "rollout/empty", "rollout/repetitive"],
}
_SCHEDULES = {
    "Learning rate": ["train/lr"],
    "Length limit, in tokens": ["rollout/max_new_tokens"],
    "Unmasking threshold": ["rollout/threshold"],
}
_NOT_OF_A_DRAFTER = {"Reward", "Tokens a round", "Tokens a forward", "Unmasking threshold"}
"""A drafter changes no response, and a rollout's large batch may leave it no rows to draft in."""


def sections(runs: list[Run]) -> dict[str, list[Chart]]:
    trained = [run for run in runs if run.trained]
    drafters = bool(trained) and all(run.trains_a_drafter for run in trained)
    names = sorted({name for run in trained for name in run.metrics})
    repeats = {n for n in names if n.startswith("schedule/") and _repeats_a_chart(runs, n)}
    names = [name for name in names if name not in repeats]
    scheduled = {n.partition("/")[2]: [n] for n in names if n.startswith("schedule/")}
    tables = {
        "held_out": _HELD_OUT,
        "training": _TRAINING,
        "schedules": _SCHEDULES | scheduled,
        "time": {"Seconds a step": list(PHASES), "Seconds an evaluation": ["time/evaluate"]},
    }
    for section, table in tables.items() if drafters else ():
        tables[section] = {t: group for t, group in table.items() if t not in _NOT_OF_A_DRAFTER}
    depths = sorted((n for n in names if n.startswith(ACCEPTANCE)), key=lambda n: (len(n), n))
    shown = {name for table in tables.values() for group in table.values() for name in group}
    shown |= {*depths, "eval/tokens_per_forward"}
    # The many figures of each set and decoding are in a table, and would bury the others.
    rest = [n for n in names if n not in shown and not (n.startswith("eval/") and n.count("/") > 2)]
    tables["others"] = {name: [name] for name in rest}
    charts = {
        section: [_by_step(runs, title, group) for title, group in table.items()]
        for section, table in tables.items()
    }
    speed, trade_off = _speed(runs), _trade_off(runs)
    about = "The share of drafts that are right, on training responses"
    acceptance = [_by_step(runs, "Acceptance by depth", depths, about)] if depths else []
    # A drafter leaves the responses as they were, so its accuracy is a flat line.
    first = [speed, *acceptance, trade_off] if drafters else [*_accuracy(runs), trade_off, speed]
    charts["evaluation"] = [*first, *charts.pop("held_out")]
    charts["training"] += [] if drafters else acceptance
    charts["time"].insert(1, _sampling_speed(runs))
    return {section: [c for c in found if c.series] for section, found in charts.items()}


def cost_metric(runs: list[Run]) -> tuple[str, str]:
    """GPU hours, or device hours where a run used no GPU."""
    if all(run.latest("cost/gpu_hours") for run in runs if run.trained):
        return "cost/gpu_hours", "GPU hour"
    return "cost/device_hours", "device hour"


def _repeats_a_chart(runs: list[Run], name: str) -> bool:
    """A schedule of the length or the threshold is logged under two names."""
    return any(
        all(run.metrics[name] == run.metrics.get(other) for run in runs if name in run.metrics)
        for [other] in _SCHEDULES.values()
    )


def _by_step(runs: list[Run], title: str, names: list[str], caption: str = "") -> Chart:
    def label(name: str) -> str:
        if name.startswith(ACCEPTANCE):
            return name.replace(ACCEPTANCE, "depth ")
        return PHASES.get(name, name.rpartition("/")[2]) if len(names) > 1 else ""

    lines = [
        (run, label(name), thinned(points, keep_peaks="grad_norm" in name))
        for run in runs
        for name in names
        if (points := run.curve(name))
    ]
    caption = caption or ", ".join(names) * (names != [title])
    return Chart(title, _series(runs, lines), percent=is_share(names[0]), caption=caption)


def _evaluated(runs: list[Run], figure: str) -> tuple[list[tuple[Run, str, Points]], str]:
    """The figure's curves by step, and a caption that says what they are."""
    curves = [(run, "", run.curve(f"eval/{figure}")) for run in runs]
    caption = "The mean over sets of each one's best decoding"
    if len(runs) == 1:
        run, caption = runs[0], "Each set under each decoding"
        curves = [
            (run, f"{name} / {decoding}", run.curve(f"eval/{name}/{decoding}/{figure}"))
            for name, decoding in run.decodings
        ] or curves
    return curves, caption


def _speed(runs: list[Run]) -> Chart:
    curves, caption = _evaluated(runs, "tokens_per_forward")
    return Chart("Tokens a forward by step", _series(runs, curves), caption=caption)


def _accuracy(runs: list[Run]) -> list[Chart]:
    curves, caption = _evaluated(runs, "accuracy")
    cost, unit = cost_metric(runs)
    by_cost = [
        (run, label, _against(points, run.metrics.get(cost))) for run, label, points in curves
    ]
    about = "Training only" + ("" if unit == "GPU hour" else "; with no GPU, a device is a process")
    return [
        Chart("Accuracy by step", _series(runs, curves), "step", True, caption),
        Chart(f"Accuracy by {unit}", _series(runs, by_cost), f"{unit}s", True, about),
    ]


def _trade_off(runs: list[Run]) -> Chart:
    # Older folders have no count of forwards, and one axis cannot mix the two units.
    counted = all(run.latest("eval/tokens_per_forward") for run in runs if run.decodings)
    unit = "forward" if counted else "round"
    by_set: dict[tuple[int, str], list[tuple[float, float, str]]] = {}
    for place, run in enumerate(runs):
        for name, decoding in run.decodings:
            speed = run.latest(f"eval/{name}/{decoding}/tokens_per_{unit}")
            accuracy = run.latest(f"eval/{name}/{decoding}/accuracy")
            if speed is not None and accuracy is not None:
                by_set.setdefault((place, name), []).append((speed, accuracy, decoding))
    own_colours = len({place for place, _ in by_set}) == len(by_set)
    series = [
        Series(
            _label(runs, runs[place], name),
            [(speed, accuracy) for speed, accuracy, _ in sorted(found)],
            place if own_colours else style,
            tuple(decoding for *_, decoding in sorted(found)),
        )
        for style, ((place, name), found) in enumerate(by_set.items())
    ]
    caption = "A point for each decoding, at the last evaluation"
    return Chart("Accuracy against speed", series, f"tokens a {unit}", True, caption)


def _sampling_speed(runs: list[Run]) -> Chart:
    lines = []
    for run in runs:
        seconds = dict(run.metrics.get("time/rollout", []))
        tokens = run.metrics.get("rollout/tokens", [])
        speeds = [(step, count / seconds[step]) for step, count in tokens if seconds.get(step)]
        lines.append((run, "", thinned(speeds)))
    caption = "rollout/tokens over time/rollout"
    return Chart("Tokens sampled a second", _series(runs, lines), caption=caption)


def _against(points: Points, spent: Points | None) -> Points:
    """`points` with each step replaced by what had been spent by then."""
    if not spent:
        return []
    steps, totals = [step for step, _ in spent], [0.0, *(total for _, total in spent)]
    return [(totals[bisect_right(steps, step)], value) for step, value in points]


def _series(runs: list[Run], lines: Iterable[tuple[Run, str, Points]]) -> list[Series]:
    """Where each run has one line, it keeps its own colour from chart to chart."""
    return [
        Series(_label(runs, run, label), points, place if label else runs.index(run))
        for place, (run, label, points) in enumerate(lines)
        if points
    ]


def _label(runs: list[Run], run: Run, label: str) -> str:
    return label if len(runs) == 1 else ": ".join(filter(None, [run.name, label]))
