"""The folder of a `fit` or a `validate`, as the report sees it."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from lit_difrl.display.numbers import FIRST_DRAFT
from lit_difrl.runs.files import Points, is_validation, read_config, read_metrics, read_results


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    metrics: dict[str, Points]
    description: str
    """The model and objective, from config.yaml."""
    trained: bool = True
    """False for a `validate`, whose scores have no step."""

    @property
    def trains_a_drafter(self) -> bool:
        return FIRST_DRAFT in self.metrics

    @property
    def last_step(self) -> int:
        return int(max((points[-1][0] for points in self.metrics.values()), default=0))

    @property
    def decodings(self) -> list[tuple[str, str]]:
        return self.scored("eval")

    def scored(self, split: str) -> list[tuple[str, str]]:
        """Each set and decoding of `eval` or `test`."""
        names = (name.split("/") for name in self.metrics)
        found = (p for p in names if len(p) == 4 and p[0] == split and p[3] == "tokens_per_round")
        return [(parts[1], parts[2]) for parts in found]

    def curve(self, name: str) -> Points:
        return self.metrics.get(name, []) if self.trained else []

    def latest(self, name: str) -> float | None:
        return self.metrics[name][-1][1] if name in self.metrics else None


def best_point(points: Points, mode: str, metrics: dict[str, Points]) -> tuple[float, float]:
    """As for `best/`: a tie goes to the later step, and only the latest block size counts."""
    sizes = metrics.get("schedule/block_size", [])
    earlier = max((step for step, size in sizes if size != sizes[-1][1]), default=-1)
    points = [point for point in points if point[0] > earlier] or points
    return (max if mode == "max" else min)(reversed(points), key=lambda point: point[1])


def read_runs(folders: list[Path]) -> list[Run]:
    """Each is named by as much of its path's end as tells it from the others."""
    runs = list(map(_read, dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders)))
    paths, depth = {Path(run.name) for run in runs}, 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    # A model's last part alone, such as `best`, says too little.
    ends = [str(Path(*Path(r.name).parts[-max(depth, 1 if r.trained else 2) :])) for r in runs]
    return [
        replace(run, name=end if ends.count(end) == 1 else f"{end} ({_tag(run, runs)})")
        for run, end in zip(runs, ends, strict=True)
    ]


def _read(folder: Path) -> Run:
    """Named by its whole path, or by its model's, since a `validate` folder's name is a hash."""
    if is_validation(folder):
        model, metrics = read_results(folder)
        command = "test" if any(name.startswith("test/") for name in metrics) else "validate"
        return Run(model, folder, metrics, f"{command} · {model}", trained=False)
    return Run(str(folder), folder, read_metrics(folder), _describe(folder))


def _tag(run: Run, runs: list[Run]) -> str:
    """What tells two scorings of one model apart."""
    alike = sum(other.folder.name == run.folder.name for other in runs)
    return run.folder.name if alike == 1 else str(run.folder)


def _describe(folder: Path) -> str:
    try:
        model = read_config(folder)["model"]
        policy, objective = model["policy"], model.get("objective") or {"class_path": "Distill"}
        parts = [objective["class_path"].rpartition(".")[2], policy["name"]]
        if policy.get("block_size"):
            parts.append(f"blocks of {policy['block_size']}")
        return " · ".join(parts)
    except (KeyError, TypeError, AttributeError):
        return ""
