"""The files of a run folder: their names and format versions. Nothing here imports torch."""

from __future__ import annotations

import csv
import json
import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safer
import yaml

from lit_difrl.errors import UserError

log = logging.getLogger(__name__)

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class JsonFile:
    """A file that holds one object, with the version of its format."""

    name: str
    version: int

    def text(self, **fields: Any) -> str:
        return json.dumps({"version": self.version, **fields}, indent=2) + "\n"

    def write(self, folder: Path, **fields: Any) -> None:
        write_whole(folder / self.name, [self.text(**fields)])

    def read(self, folder: Path) -> dict[str, Any]:
        """Empty if the file is missing or damaged."""
        try:
            return dict(json.loads((folder / self.name).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}


CHECKPOINTS, SNAPSHOTS, BEST, FINAL = "checkpoints", "snapshots", "best", "final"
CONFIG, METRICS, SAMPLES, REPORT = "config.yaml", "metrics.csv", "samples", "report.html"
CONFIG_HEADER = "# A run of lit-difrl, format 1\n"
SAMPLE_VERSION = 1
"""Of each line of a file of samples, or of a journal."""
PARENT_JSON = JsonFile("parent.json", 1)
BEST_JSON = JsonFile("best.json", 1)
FINAL_JSON = JsonFile("final.json", 1)
SNAPSHOT_JSON = JsonFile("snapshot.json", 1)
STAGES_JSON = JsonFile("stages.json", 1)
COMPARISON_JSON = JsonFile("comparison.json", 1)
RESULTS_JSON = JsonFile("results.json", 1)
VALIDATION_SAMPLES = {"policy": "samples.jsonl", "reference": "reference_samples.jsonl"}
JOURNALS = "unfinished-*.jsonl"


def open_whole(path: Path) -> safer.SafeIO[str]:
    """Replaces a file atomically once it is closed, so that no reader, and no kill, finds half."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    return safer.open(
        path, "w", encoding="utf-8", errors="backslashreplace", make_parents=True, temp_file=draft
    )


def write_whole(path: Path, parts: Iterable[str]) -> None:
    with open_whole(path) as file:
        file.writelines(parts)


def write_if_possible(path: Path, parts: Iterable[str]) -> None:
    try:
        write_whole(path, parts)
    except OSError as error:
        log.warning("%s was not written, and training goes on: %s", path, error)


def read_config(folder: Path, name: str = CONFIG) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        return dict(yaml.safe_load((folder / name).read_bytes()))
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        return {}


def metric_rows(folder: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each step's filled cells, less a row that is half written."""
    if not (folder / METRICS).is_file():
        return
    with (folder / METRICS).open(encoding="utf-8-sig", errors="replace", newline="") as file:
        for row in csv.DictReader(file):
            if None not in row and None not in row.values() and row.get("step", "").isdecimal():
                yield int(row["step"]), {name: cell for name, cell in row.items() if cell}


def read_metrics(folder: Path) -> dict[str, Points]:
    """Each metric's finite values by step."""
    found: dict[str, dict[float, float]] = defaultdict(dict)
    for step, row in metric_rows(folder):
        for name, cell in row.items():
            with suppress(ValueError):
                if name != "step" and math.isfinite(value := float(cell)):
                    found[name][step] = value
    return {name: sorted(values.items()) for name, values in found.items()}


def final_step(folder: Path) -> int | None:
    """The step of the run's `final/`."""
    return FINAL_JSON.read(folder / FINAL).get("step")


def is_validation(folder: Path) -> bool:
    return (folder / RESULTS_JSON.name).is_file() and not (folder / METRICS).is_file()


def read_results(folder: Path) -> tuple[str, dict[str, Points]]:
    """The model that `validate` scored, and its finite metrics as those of a step 0."""
    path, saved = folder / RESULTS_JSON.name, RESULTS_JSON.read(folder)
    if isinstance(version := saved.get("version"), int) and version > RESULTS_JSON.version:
        raise UserError(f"{path} is from a newer lit-difrl. Upgrade to read it.")
    try:
        values = {name: float(value) for name, value in saved["metrics"].items()}
        return str(saved["model"]), {n: [(0, v)] for n, v in values.items() if math.isfinite(v)}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged, or `validate` did not write it.") from None
