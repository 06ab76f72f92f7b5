"""Writes the report: one page that needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
import os
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from lit_difrl.report import charts, tables
from lit_difrl.report.excerpts import read_excerpts
from lit_difrl.report.run import read_runs
from lit_difrl.report.sections import sections
from lit_difrl.runs.files import write_whole

_ASSETS = Path(__file__).with_name("assets")


def write_report(folders: list[Path], page: Path) -> None:
    """One folder of `fit` or `validate`, or several side by side."""
    runs = read_runs(folders)
    samples = [
        {
            "name": f"{run.name}: {name}" if len(runs) > 1 else name,
            "steps": list(steps.items()),
            "trained": run.trained,
        }
        for run in runs
        for name, steps in read_excerpts(run.folder).items()
    ]
    write_whole(page, [_template().render(runs=runs, charts=sections(runs), samples=samples)])


def is_report(page: Path) -> bool:
    """Whether the file is a report, or empty, so that replacing it loses nothing."""
    if not (page.is_file() and os.access(page, os.R_OK)):
        return False
    with page.open("rb") as file:
        start = file.read(1024)
    return not start or b'content="lit-difrl report' in start


@cache
def _template() -> Template:
    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        auto_reload=False,  # an upgrade during a run must not mix two versions' templates
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    style, script = ((_ASSETS / f"page.{kind}").read_text("utf-8") for kind in ("css", "js"))
    # The page's security policy lets this script run, and no other.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assets = {"style": style, "script": script, "script_hash": script_hash}
    return environment.get_template(
        "page.html", globals=assets | {"frame": charts, "tables": tables}
    )
