"""A run folder, as the report sees it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lit_difrl.report.files import Points, read_metrics


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    metrics: dict[str, Points]
    description: str
    """The model and objective, from config.yaml. Nothing else of it goes into the page."""

    @property
    def last_step(self) -> int:
        return int(max((points[-1][0] for points in self.metrics.values()), default=0))

    @property
    def decodings(self) -> list[tuple[str, str]]:
        """Each evaluated set and decoding."""
        split = (name.split("/") for name in self.metrics)
        found = (p for p in split if len(p) == 4 and p[0] == "eval" and p[3] == "tokens_per_round")
        return [(parts[1], parts[2]) for parts in found]

    def latest(self, name: str) -> float | None:
        return self.metrics[name][-1][1] if name in self.metrics else None


def read_runs(folders: list[Path]) -> list[Run]:
    """Each is named by as much of its path's end as tells it from the others."""
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [
        Run(str(Path(*path.parts[-depth:])), path, read_metrics(path), _describe(path))
        for path in paths
    ]


def _describe(folder: Path) -> str:
    try:
        text = (folder / "config.yaml").read_text(encoding="utf-8")
        model: Any = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["model"]
        policy, objective = model["policy"], model.get("objective") or {"class_path": "Distill"}
        parts = [objective["class_path"].rpartition(".")[2], policy["name"]]
        if policy.get("block_size"):
            parts.append(f"blocks of {policy['block_size']}")
        return " · ".join(parts)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError):
        return ""
