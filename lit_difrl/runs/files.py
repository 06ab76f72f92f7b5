"""The files of a run folder that the report reads and writes."""

from __future__ import annotations

import csv
import json
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from lit_difrl.errors import UserError

METRICS, RESULTS = "metrics.csv", "results.json"
"""What marks the folder of a `fit`, and that of a `validate`."""
READS_RESULTS = 1

Points = list[tuple[float, float]]
SampleKind = Literal["eval", "rollout"]


def read_metrics(folder: Path) -> dict[str, Points]:
    """Each metric's finite values by step. A row that is still being written is left out."""
    found: dict[str, dict[float, float]] = {}
    if not (folder / METRICS).is_file():
        return {}
    with (folder / METRICS).open(encoding="utf-8-sig", errors="replace", newline="") as file:
        for row in csv.DictReader(file):
            step = _number(row.pop("step", None))
            if step is None or None in row or None in row.values():
                continue
            for name, cell in row.items():
                if cell and (value := _number(cell)) is not None:
                    found.setdefault(name, {})[step] = value
    return {name: sorted(values.items()) for name, values in found.items()}


def is_validation(folder: Path) -> bool:
    return (folder / RESULTS).is_file() and not (folder / METRICS).is_file()


def read_results(folder: Path) -> tuple[str, dict[str, Points]]:
    """The model that `validate` scored, and its finite metrics as those of a step 0."""
    path = folder / RESULTS
    try:
        saved: Any = json.loads(path.read_bytes())
        if saved["version"] > READS_RESULTS:
            raise UserError(f"{path} is from a newer lit-difrl. Upgrade to read it.")
        values = {name: float(value) for name, value in saved["metrics"].items()}
        return str(saved["model"]), {n: [(0, v)] for n, v in values.items() if math.isfinite(v)}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged, or `validate` did not write it: {error!r}") from None


def best_point(points: Points, mode: str, folder: Path) -> tuple[float, float]:
    """As for `best/`: a tie goes to the later step, and only the latest block size counts."""
    sizes = read_metrics(folder).get("schedule/block_size", [])
    earlier = max((step for step, size in sizes if size != sizes[-1][1]), default=-1)
    points = [point for point in points if point[0] > earlier] or points
    return (max if mode == "max" else min)(reversed(points), key=lambda point: point[1])


def saved_step(model: Path) -> int | None:
    """The step of a run's `best/` or `final/`."""
    try:
        return json.loads((model / f"{model.name}.json").read_text(encoding="utf-8"))["step"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def samples_path(folder: Path, kind: SampleKind, step: int) -> Path:
    return folder / "samples" / f"{kind}-{step:06d}.jsonl"


def samples_paths(folder: Path, kind: SampleKind) -> dict[int, Path]:
    """The files of one kind, by step and in order."""
    names = (re.fullmatch(rf"{kind}-(\d+)\.jsonl", path.name) for path in folder.glob("samples/*"))
    return dict(sorted((int(name[1]), folder / "samples" / name[0]) for name in names if name))


def write_whole(path: Path, parts: Iterable[str]) -> None:
    """Replace a file in one move, so that no reader, and no kill, finds half of it."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(parts)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _number(cell: str | None) -> float | None:
    try:
        value = float(cell or "")
    except ValueError:
        return None
    return value if math.isfinite(value) else None
