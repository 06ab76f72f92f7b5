"""Which charts a report has, and what goes into each."""

from __future__ import annotations

from dataclasses import replace

from lit_difrl.display.numbers import ACCEPTANCE, is_share
from lit_difrl.report.charts import Chart, Series
from lit_difrl.report.curves import AXES, Curve, Plotter
from lit_difrl.report.groups import Group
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


def sections(plotter: Plotter) -> dict[str, list[Chart]]:
    runs = [run for group in plotter.groups for run in group.runs]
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
        section: [metric_chart(plotter, title, group) for title, group in table.items()]
        for section, table in tables.items()
    }
    speed = _evaluated(plotter, "Tokens a forward", "tokens_per_forward")
    trade_off, accuracy = _trade_off(plotter), _accuracy(plotter, cost_metric(runs)[0])
    about = "The share of drafts that are right, on training responses"
    acceptance = [metric_chart(plotter, "Acceptance by depth", depths, about)] if depths else []
    # A drafter leaves the responses as they were, so its accuracy is a flat line.
    first = [speed, *acceptance, trade_off] if drafters else [*accuracy, trade_off, speed]
    charts["evaluation"] = [*first, *charts.pop("held_out")]
    charts["training"] += [] if drafters else acceptance
    lines = [(group, "", _sampling_speed) for group in plotter.groups]
    about = "rollout/tokens over time/rollout"
    charts["time"].insert(1, plotter.chart("Tokens sampled a second", lines, about, False))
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


def metric_chart(plotter: Plotter, title: str, names: list[str], caption: str = "") -> Chart:
    def label(name: str) -> str:
        if name.startswith(ACCEPTANCE):
            return name.replace(ACCEPTANCE, "depth ")
        return PHASES.get(name, name.rpartition("/")[2]) if len(names) > 1 else ""

    lines = [
        (group, label(name), name)
        for group in plotter.groups
        for name in names
        if any(run.curve(name) for run in group.runs)
    ]
    caption = caption or ", ".join(names) * (names != [title])
    return plotter.chart(title, lines, caption, is_share(names[0]))


def _evaluated(plotter: Plotter, title: str, figure: str) -> Chart:
    lines: list[Curve] = [(group, "", f"eval/{figure}") for group in plotter.groups]
    caption = "The mean over sets of each one's best decoding"
    if len(plotter.groups) == 1:
        group, caption = plotter.groups[0], "Each set under each decoding"
        lines = [
            (group, f"{name} / {decoding}", f"eval/{name}/{decoding}/{figure}")
            for name, decoding in group.runs[0].decodings
        ] or lines
    return plotter.chart(f"{title} by {AXES[plotter.x]}", lines, caption, is_share(figure))


def _accuracy(plotter: Plotter, cost: str) -> list[Chart]:
    """Against hours, and against the report's own axis or else steps."""
    hours = cost.removeprefix("cost/")
    axes = "step" if plotter.x == hours else plotter.x, hours
    first, second = (_evaluated(replace(plotter, x=x), "Accuracy", "accuracy") for x in axes)
    about = "Training only" + "; with no GPU, a device is a process" * (hours != "gpu_hours")
    return [first, replace(second, caption=about)]


def _trade_off(plotter: Plotter) -> Chart:
    groups = [group for group in plotter.groups if group.runs[0].decodings]
    # Older folders have no count of forwards, and one axis cannot mix the two units.
    unit = "forward" if all(g.mean("eval/tokens_per_forward") for g in groups) else "round"
    by_set: dict[tuple[Group, str], list[tuple[float, float, str]]] = {}
    for group in groups:
        for name, decoding in group.runs[0].decodings:
            speed = group.mean(f"eval/{name}/{decoding}/tokens_per_{unit}")
            accuracy = group.mean(f"eval/{name}/{decoding}/accuracy")
            if speed is not None and accuracy is not None:
                by_set.setdefault((group, name), []).append((speed, accuracy, decoding))
    own_colours = len({group for group, _ in by_set}) == len(by_set)
    series = [
        Series(
            plotter.label(group, name),
            [(speed, accuracy) for speed, accuracy, _ in sorted(found)],
            plotter.groups.index(group) if own_colours else style,
            tuple(decoding for *_, decoding in sorted(found)),
        )
        for style, ((group, name), found) in enumerate(by_set.items())
    ]
    caption = "A point for each decoding, at the last evaluation"
    return Chart("Accuracy against speed", series, f"tokens a {unit}", True, caption)


def _sampling_speed(run: Run) -> Points:
    seconds = dict(run.curve("time/rollout"))
    tokens = run.curve("rollout/tokens")
    return [(step, count / seconds[step]) for step, count in tokens if seconds.get(step)]
