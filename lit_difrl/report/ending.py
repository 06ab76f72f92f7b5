"""The last lines of a run: how far it came, where the model is and what to try next."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from lit_difrl.display.commands import command, generate_command, short_path
from lit_difrl.display.numbers import duration, metric
from lit_difrl.display.tables import print_facts
from lit_difrl.errors import UserError
from lit_difrl.evaluation.comparison_table import print_comparison, read_comparison
from lit_difrl.policy import inspect_model
from lit_difrl.report.run import best_point
from lit_difrl.runs.files import BEST, CONFIG, FINAL, REPORT, final_step, read_metrics
from lit_difrl.runs.folder import checkpoints
from lit_difrl.types import Row


@dataclass
class Ending:
    """Collects what the last lines need while the run goes on."""

    monitor: str | None = None
    mode: str = "max"
    scores: dict[float, float] = field(default_factory=dict)
    """The monitored metric by step, in this process. Earlier ones are in metrics.csv."""
    rows: list[Row] = field(default_factory=list)
    """Prompts to suggest."""
    decoding: dict[str, Any] = field(default_factory=dict)
    """The options of `generate` that decode as evaluation did."""
    fallbacks: dict[str, str] = field(default_factory=dict)

    def take(self, step: int, monitored: tuple[str, float, str] | None) -> None:
        if monitored:
            self.monitor, self.scores[step], self.mode = monitored

    def print(self, folder: Path, step: int, total_steps: int | None, seconds: float) -> None:
        unfinished = total_steps is None or step < total_steps
        done = f"{'Stopped' if unfinished else 'Finished'} at step {step}"
        Console().print(Text(f"\n{done}, after {duration(seconds)}.", "bold"))

        facts = self._scores(folder)
        if self.fallbacks:
            facts["Fallback"] = f"{', '.join(self.fallbacks)} failed: see `lit-difrl doctor`"
        models = [folder / BEST] if (folder / BEST).is_dir() else []
        if final_step(folder) == step:  # A signal leaves an earlier job's in place.
            models.append(folder / FINAL)
        facts |= dict(zip(["Model", "Last model"], map(short_path, models), strict=False))
        if (folder / REPORT).is_file():
            facts["Report"] = short_path(folder / REPORT)
        if models and (comparison := read_comparison(folder, step)):
            print_facts(facts)
            print_comparison(*comparison)
            facts = self._commands(models[-1], [row.model for row in comparison[1]])
        elif models:
            compared = [short_path(models[0])] if _has_drafter(models[0]) else []
            facts |= self._commands(models[0], compared)
        if unfinished and (folder / CONFIG).is_file() and checkpoints(folder):
            facts["Resume"] = command("fit", "--config", folder / CONFIG, "--ckpt_path", "last")
        print_facts(facts)

    def _commands(self, model: Path, compared: list[str]) -> dict[str, str]:
        commands = {"Try": generate_command(model, self.rows, self.decoding)}
        if compared:
            commands["Compare"] = command("compare", *dict.fromkeys(compared))
        return commands

    def _scores(self, folder: Path) -> dict[str, str]:
        logged = read_metrics(folder)
        name, mode = self.monitor, self.mode
        if name is None:  # No evaluation ran in this process.
            name, mode = ("eval/loss", "min") if "eval/loss" in logged else ("eval/accuracy", "max")
        scores = dict(sorted((dict(logged.get(name, [])) | self.scores).items()))
        if not scores:
            return {}
        best, last = best_point(list(scores.items()), mode, logged)[0], max(scores)
        steps = {"Before": 0.0} if 0 in scores else {}
        steps |= {"After": last} if last else {}
        steps |= {"Best": best} if best != last else {}
        return {
            label: f"{name} {metric(name, scores[step])} (step {step:.0f})"
            for label, step in steps.items()
        }


def _has_drafter(model: Path) -> bool:
    try:
        return inspect_model(str(model)).drafter is not None
    except UserError:
        return False
