"""`lit-difrl report`: one page of charts and samples for a run, or for several."""

from __future__ import annotations

import argparse
import csv
from pathlib import Path

from lit_difrl.errors import UserError
from lit_difrl.report.commands import short_path
from lit_difrl.report.page import is_report, write_report
from lit_difrl.report.text import printable


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lit-difrl report",
        description="Write one page of charts and samples. A run may still be going.",
    )
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="A run folder.")
    parser.add_argument(
        "--out",
        type=Path,
        help="The page to write. By default RUN/report.html, or ./report.html for several runs.",
    )
    args = parser.parse_args(argv)
    folders = [_run_folder(given.expanduser()) for given in args.runs]
    usual = (folders[0] if len(folders) == 1 else Path()) / "report.html"
    page = (args.out or usual).expanduser()
    if page.exists() and not is_report(page):
        raise UserError(f"{page} exists, and is not a lit-difrl report. Choose a name with --out.")
    try:
        write_report(folders, page)
    except (OSError, csv.Error) as error:
        raise UserError(f"Cannot write the report {page}: {error}") from error
    print(printable(short_path(page)))


def _run_folder(folder: Path) -> Path:
    if (folder / "metrics.csv").is_file():
        return folder
    if not folder.exists():
        raise UserError(f"The run folder {folder} does not exist.")
    near = [*sorted(folder.glob("*/metrics.csv"))[-3:], folder.parent / "metrics.csv"]
    runs = [str(path.parent) for path in near if path.is_file()]
    fix = (
        f"Did you mean {' or '.join(runs)}?" if runs else "Give a folder that `fit` has logged to."
    )
    raise UserError(f"{folder} is not a run: there is no metrics.csv in it. {fix}")
