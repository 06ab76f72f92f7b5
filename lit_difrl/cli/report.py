"""`lit-difrl report`: one page of charts and samples for a run, or for several."""

from __future__ import annotations

import argparse
import csv
from pathlib import Path

from lit_difrl.display.commands import short_path
from lit_difrl.display.text import printable
from lit_difrl.errors import UserError
from lit_difrl.report.page import is_report, write_report
from lit_difrl.runs.files import JOURNALS, METRICS, REPORT, RESULTS_JSON

RESULTS = RESULTS_JSON.name


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lit-difrl report",
        description="Write one page of charts and samples. A run may still be going.",
    )
    parser.add_argument(
        "runs",
        metavar="RUN",
        nargs="+",
        type=Path,
        help="A run folder, one that `validate` wrote, or one that holds several of the latter.",
    )
    parser.add_argument(
        "--out",
        type=Path,
        help="The page to write. By default RUN/report.html, or ./report.html for several runs.",
    )
    args = parser.parse_args(argv)
    given = [folder.expanduser() for folder in args.runs]
    folders = [found for folder in given for found in _folders(folder)]
    usual = (given[0] if len(given) == 1 else Path()) / REPORT
    page = (args.out or usual).expanduser()
    if page.exists() and not is_report(page):
        raise UserError(f"{page} exists, and is not a lit-difrl report. Choose a name with --out.")
    try:
        write_report(folders, page)
    except (OSError, csv.Error) as error:
        raise UserError(f"Cannot write the report {page}: {error}") from error
    print(printable(short_path(page)))


def _folders(folder: Path) -> list[Path]:
    """The run or validation that `folder` is, or the validations that are all it holds."""
    if (folder / METRICS).is_file() or (folder / RESULTS).is_file():
        return [folder]
    if not folder.exists():
        raise UserError(f"The run folder {folder} does not exist.")
    runs = sorted(folder.glob(f"*/{METRICS}"))[-3:]
    scored = sorted([*folder.glob(f"*/{RESULTS}"), *folder.glob(f"validate/*/{RESULTS}")])
    if scored and not runs:
        return [path.parent for path in scored]
    near = [str(path.parent) for path in (*runs, folder.parent / METRICS) if path.is_file()]
    near += sorted({str(path.parents[1]) for path in scored} - {str(folder)})
    unfinished = (f"{inside}{JOURNALS}" for inside in ("", "*/", "validate/*/"))
    if not runs and any(any(folder.glob(pattern)) for pattern in unfinished):
        raise UserError(f"The `validate` in {folder} has not finished. Run it again to go on.")
    fix = "Give a folder that `fit` or `validate` wrote."
    fix = f"Did you mean {' or '.join(near)}?" if near else fix
    raise UserError(f"{folder} is not a run: there is no {METRICS} or {RESULTS} in it. {fix}")
