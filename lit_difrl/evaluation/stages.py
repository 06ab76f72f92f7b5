"""Continual training's matrix of stages and sets, and what each set has lost."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from lit_difrl.display.tables import print_table
from lit_difrl.evaluation.result import EvaluationResult
from lit_difrl.runs.files import STAGES_JSON, write_if_possible

_SIGNS = {"accuracy": 1, "loss": -1}


class StageMatrix:
    """A row for the starting model and for each finished stage, with each set's figures."""

    def __init__(self, rows: Sequence[dict[str, Any]] = ()) -> None:
        self.rows = list(rows)

    def add(self, result: EvaluationResult) -> None:
        row: dict[str, Any] = {"stage": result.stage, "step": result.step}
        names = [name.split("/") for name in result.metrics]
        for figure in _SIGNS:
            own = [parts for parts in names if parts[2:] == [figure]]
            row[figure] = {parts[1]: result.metrics["/".join(parts)] for parts in own}
        self.rows = [*(old for old in self.rows if old["step"] < result.step), row]

    def forgetting(self, figure: str) -> dict[str, float]:
        """How much worse each set's latest figure is than its best in any row."""
        sign, latest = _SIGNS[figure], self.rows[-1][figure]
        return {
            name: max(sign * row[figure].get(name, now) for row in self.rows) - sign * now
            for name, now in latest.items()
        }

    def metrics(self) -> dict[str, float]:
        metrics = {}
        for figure in _SIGNS:
            if lost := self.forgetting(figure):
                metrics[f"forgetting/{figure}"] = fmean(lost.values())
                metrics |= {f"forgetting/{figure}/{name}": value for name, value in lost.items()}
        return metrics

    def save(self, folder: Path) -> None:
        forgetting = {figure: self.forgetting(figure) for figure in _SIGNS}
        text = STAGES_JSON.text(stages=self.rows, forgetting=forgetting)
        write_if_possible(folder / STAGES_JSON.name, [text])

    def show(self) -> None:
        for figure in _SIGNS if self.rows else ():
            if not (lost := self.forgetting(figure)):
                continue
            lines = [(row["stage"] or "(start)", row["step"], row[figure]) for row in self.rows]
            cells = [
                [stage, str(step), *(f"{own[name]:.3f}" if name in own else "-" for name in lost)]
                for stage, step, own in [*lines, ("(forgetting)", "", lost)]
            ]
            print_table(f"{figure.capitalize()} after each stage", ["stage", "step", *lost], cells)
