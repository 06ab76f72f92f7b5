"""`lit-difrl report`: one page of charts and samples for a run, or for several."""

from __future__ import annotations

import argparse
import csv
import os
import sys
from pathlib import Path

from lit_difrl.display.commands import short_path
from lit_difrl.display.text import printable
from lit_difrl.errors import UserError, nearest
from lit_difrl.report.curves import AXES, Plotter
from lit_difrl.report.groups import group_runs
from lit_difrl.report.page import MARK, render_image, render_page
from lit_difrl.report.run import Run, read_runs
from lit_difrl.report.sections import cost_metric, metric_chart
from lit_difrl.report.sweep import CSV_START, Sweep
from lit_difrl.runs.files import JOURNALS, METRICS, REPORT, RESULTS_JSON, write_whole

RESULTS = RESULTS_JSON.name
_SCORED_IN = ("*/", "validate/*/", "test/*/")


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    given = [folder.expanduser() for folder in args.runs]
    folders = [found for folder in given for found in _folders(folder)]
    usual = (given[0] if len(given) == 1 else Path()) / REPORT
    page = (args.out or usual).expanduser()
    paths = {"out": page} | {k: p.expanduser() for k in ("csv", "svg") if (p := getattr(args, k))}
    _require_free(paths)
    try:
        runs = read_runs(folders)
        _require_logged(args.metric, runs)
        sweep, x = Sweep(group_runs(runs, args.ignore, args.each), args.metric), _axis(args.x, runs)
        texts = {"out": render_page(sweep, x)}
        texts |= {"csv": sweep.csv()} if args.csv else {}
        texts |= {"svg": _image(sweep, x)} if args.svg else {}
        for option, page in paths.items():
            write_whole(page, [texts[option]])
    except (OSError, csv.Error) as error:
        raise UserError(f"Cannot write the report {page}: {error}") from error
    for table in (sweep.results(), sweep.differences()) if len(runs) > 1 else ():
        if table.rows[1:]:
            print(table.markdown(), file=sys.stderr)  # Scripts read the paths from stdout.
    print(*(printable(short_path(path)) for path in paths.values()), sep="\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lit-difrl report",
        description="Write one page of charts and samples. A run may still be going. Runs that "
        "differ only in seed are averaged, and the others are compared with the first.",
    )
    add = parser.add_argument
    add(
        "runs",
        metavar="RUN",
        nargs="+",
        type=Path,
        help="A run folder, one that `validate` or `test` wrote, or one that holds several such.",
    )
    add(
        "--out",
        type=Path,
        help="The page to write. By default RUN/report.html, or ./report.html for several runs.",
    )
    add("--csv", type=Path, metavar="FILE", help="Also write the table of settings and scores.")
    add("--svg", type=Path, metavar="FILE", help="Also write the chart of the first metric.")
    add("--x", choices=AXES, default="step", help="What curves are drawn against.")
    add(
        "--metric",
        action="append",
        default=[],
        metavar="NAME",
        help="A column of the table, such as rollout/reward. Repeat it for more.",
    )
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="SETTING",
        help="Average runs that also differ in this: model.policy.name, say, or 'model.engine.*'.",
    )
    add("--each", action="store_true", help="Show each seed by itself.")
    return parser


def _require_free(paths: dict[str, Path]) -> None:
    """Only an empty file, or one that `report` wrote, is replaced."""
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise UserError("The page, --csv and --svg each need a file of their own.")
    for option, path in paths.items():
        if path.is_file() and os.access(path, os.R_OK):
            with path.open(encoding="utf-8", errors="replace") as file:
                start = file.read(1024)
            if not start or (CSV_START if option == "csv" else MARK) in start:
                continue
        if path.exists():
            raise UserError(
                f"{path} exists, and is not a lit-difrl report. Choose a name with --{option}."
            )


def _require_logged(names: list[str], runs: list[Run]) -> None:
    logged = {name for run in runs for name in run.metrics}
    for name in names:
        if name not in logged:
            near = nearest(name, logged)
            raise UserError(f"--metric: no run has logged {name!r}. The nearest are: {near}.")


def _axis(x: str, runs: list[Run]) -> str:
    started = [run for run in runs if run.trained and run.last_step]
    x = cost_metric(started)[0].removeprefix("cost/") if x == "gpu_hours" else x
    for run in started if x != "step" else ():
        if not run.latest(f"cost/{x}"):
            raise UserError(f"--x: {run.name} has no {AXES[x]}s to draw against. Choose another.")
    return x


def _image(sweep: Sweep, x: str) -> str:
    name = next(iter(sweep.metrics), "eval/accuracy")
    pooled = any(len(group.runs) > 1 for group in sweep.groups)
    caption = "Mean ± standard deviation over seeds" * pooled
    chart = metric_chart(Plotter(sweep.groups, x), name, [name], caption)
    if not chart.series:
        raise UserError(f"--svg: no run has a curve of {name}. Choose one with --metric.")
    return render_image(chart)


def _folders(folder: Path) -> list[Path]:
    """The run or validation that `folder` is, or the validations that are all it holds."""
    if (folder / METRICS).is_file() or (folder / RESULTS).is_file():
        return [folder]
    if not folder.exists():
        raise UserError(f"The run folder {folder} does not exist.")
    runs = sorted(folder.glob(f"*/{METRICS}"))[-3:]
    scored = sorted(path for inside in _SCORED_IN for path in folder.glob(inside + RESULTS))
    if scored and not runs:
        return [path.parent for path in scored]
    near = [str(path.parent) for path in (*runs, folder.parent / METRICS) if path.is_file()]
    near += sorted({str(path.parents[1]) for path in scored} - {str(folder)})
    unfinished = (f"{inside}{JOURNALS}" for inside in ("", *_SCORED_IN))
    if not runs and any(any(folder.glob(pattern)) for pattern in unfinished):
        raise UserError(f"The scoring in {folder} has not finished. Run it again to go on.")
    fix = "Give a folder that `fit`, `validate` or `test` wrote."
    fix = f"Did you mean {' or '.join(near)}?" if near else fix
    raise UserError(f"{folder} is not a run: there is no {METRICS} or {RESULTS} in it. {fix}")
