"""What a person watching a run sees: a summary, the progress, and how it ended."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.console import Console

from lit_difrl.bounds import Limit
from lit_difrl.display.commands import short_path
from lit_difrl.display.numbers import count, metric, number
from lit_difrl.display.tables import print_facts
from lit_difrl.errors import checked
from lit_difrl.evaluation import EvaluationResult
from lit_difrl.evaluation.scoring import deciding_figure
from lit_difrl.module import DiffusionRL
from lit_difrl.policy.model import whole_shape
from lit_difrl.report.ending import Ending
from lit_difrl.report.status import Status, shown_live
from lit_difrl.sampling import Decoding
from lit_difrl.trainer.loop import is_dev_run
from lit_difrl.trainer.saved_state import is_resume
from lit_difrl.types import Sample


class Progress(ProgressBar):
    """Takes the place of Lightning's bar: a live display in a terminal, and log lines without one.

    Args:
        log_every_n_steps: How often to print a line when there is no terminal.
    """

    @checked("progress")
    def __init__(self, log_every_n_steps: Limit = 1) -> None:
        super().__init__()
        self.log_every_n_steps = log_every_n_steps
        self._enabled = True
        self._in_terminal = sys.stdout.isatty() and Console().is_interactive
        self._status, self._ending, self._live = Status(), Ending(), ExitStack()
        self._step_began, self._evaluation_began, self._tokens = 0.0, 0.0, 0

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_fit_start(self, trainer: Trainer, module: DiffusionRL) -> None:
        self._status = Status(module.total_steps, _interval(trainer))
        self._ending, self._evaluation_began = Ending(), time.monotonic()
        if module.policy.drafter is not None:  # in case this job never evaluates
            self._ending.monitor = "eval/tokens_per_forward"
        if self._enabled:
            print_facts(summary(trainer, module))
            self._show(trainer, module)

    def on_train_start(self, trainer: Trainer, module: DiffusionRL) -> None:
        if trainer.global_step:
            verb = "Resuming" if is_resume(trainer) else "Forking"
            self._say(f"{verb} after step {trainer.global_step}.")

    def on_train_batch_start(
        self, trainer: Trainer, module: DiffusionRL, batch: Any, index: int
    ) -> None:
        self._step_began = time.monotonic()

    def on_grading_end(self, trainer: Trainer, module: DiffusionRL, samples: list[Sample]) -> None:
        self._tokens = sum(sample.trajectory.length for sample in samples)
        if not self._ending.rows:
            self._ending.rows = [sample.row for sample in samples]

    def on_train_batch_end(
        self, trainer: Trainer, module: DiffusionRL, outputs: Any, batch: Any, index: int
    ) -> None:
        status, self._evaluation_began = self._status, time.monotonic()
        status.recent.append((time.monotonic() - self._step_began, self._tokens))
        status.step, status.metrics = trainer.global_step, module.metrics
        if status.step % self.log_every_n_steps == 0 and not self._in_terminal:
            self._say(status.line())

    def on_validation_start(self, trainer: Trainer, module: DiffusionRL) -> None:
        self._evaluation_began = time.monotonic()
        if trainer.state.fn != "fit" and self._enabled:
            self._status = Status()
            self._show(trainer, module)

    def on_test_start(self, trainer: Trainer, module: DiffusionRL) -> None:
        self.on_validation_start(trainer, module)

    def on_evaluation_end(
        self, trainer: Trainer, module: DiffusionRL, result: EvaluationResult
    ) -> None:
        if trainer.state.fn != "fit":
            self._live.close()
            return
        self._status.evaluation_seconds = time.monotonic() - self._evaluation_began
        self._ending.take(result.step, result.monitored)
        if scores := [score for score in result.scores if score.model == "policy"]:
            figure = deciding_figure(module.policy)
            best = max(scores, key=lambda score: score.summary.get(figure, 0))
            self._ending.rows = [sample.row for sample in best.samples]
            self._ending.decoding = _changed(module.evaluation[best.decoding])
        for line in _evaluation_lines(result):
            self._say(f"step {result.step} evaluation | {line}")

    def on_fit_end(self, trainer: Trainer, module: DiffusionRL) -> None:
        self._live.close()
        if self._enabled:
            folder = Path(trainer.default_root_dir)
            seconds = time.monotonic() - self._status.started
            self._ending.fallbacks = module.fallbacks
            self._ending.print(folder, trainer.global_step, module.total_steps, seconds)

    def teardown(self, trainer: Trainer, module: DiffusionRL, stage: str) -> None:
        self._live.close()

    def on_exception(self, trainer: Trainer, module: DiffusionRL, error: BaseException) -> None:
        self._live.close()

    def _show(self, trainer: Trainer, module: DiffusionRL) -> None:
        def draw() -> Status:
            self._status.phase, self._status.step = module.current_phase, trainer.global_step
            return self._status

        if self._in_terminal:
            # With soft wrapping, a long path that is printed above it can still be copied.
            self._live.enter_context(shown_live(Console(soft_wrap=True), draw))

    def _say(self, line: str) -> None:
        if self._enabled:
            print(line, flush=True)


def summary(trainer: Trainer, module: DiffusionRL) -> dict[str, str]:
    policy, data, total = module.policy, module.data, module.total_steps
    size = sum(whole_shape(weight).numel() for weight in policy.parameters())
    blocks = f"blocks of {policy.block_size}{', shifted' * policy.shift}"
    decodes = blocks if policy.drafter is None else "with a drafter"
    device = trainer.strategy.root_device.type
    sets = ", ".join(f"{s.name} ({count(len(s.rows), 'row')})" for s in data.eval_sets)
    every = f"every {count(steps, 'step')}" if (steps := _interval(trainer)) else "at the end"
    return {
        "Model": f"{policy.source}: {number(size / 1e6)}M parameters, {decodes}",
        "Objective": f"{type(module.objective).__name__}, on {trainer.world_size} x {device}",
        "Data": f"{count(data.stream.row_count, 'row')}, "
        f"{count(data.prompts_per_step, 'prompt')} a step, "
        f"{count(data.stream.steps_per_epoch, 'step')} an epoch",
        "Length": count(total, "step") if total else "open-ended",
        "Evaluation": f"{every}, on {sets}, decoded by {', '.join(module.evaluation)}"
        if sets and trainer.limit_val_batches
        else "none",
        "Run folder": "none" if is_dev_run(trainer) else short_path(Path(trainer.default_root_dir)),
    }


def _interval(trainer: Trainer) -> int | None:
    interval = trainer.val_check_interval
    return interval if isinstance(interval, int) and interval < sys.maxsize else None


def _evaluation_lines(result: EvaluationResult) -> Iterator[str]:
    for score in result.scores:
        figures, parts = score.summary, [f"{score.set}/{score.decoding}"]
        if "accuracy" in figures:
            parts.append(f"accuracy {figures['accuracy']:.1%}")
        for unit in ("round", "forward"):
            if speed := figures.get(f"tokens_per_{unit}"):
                parts.append(f"tokens/{unit} {number(speed)}")
        if speed := figures.get("tokens_per_second"):
            parts.append(f"{number(speed)} tokens/s")
        if score.model == "policy":
            yield " | ".join(parts)
    names = [f"eval/{name}" for name in ("loss", "perplexity", "preference_accuracy")]
    if held_out := [f"{n} {metric(n, result.metrics[n])}" for n in names if n in result.metrics]:
        yield " | ".join(held_out)


def _changed(decoding: Decoding) -> dict[str, Any]:
    """Drafting changes no response, so a suggested command leaves it to the model's default."""
    usual, given = asdict(Decoding()), asdict(replace(decoding, draft=None, draft_rows=None))
    return {name: value for name, value in given.items() if value != usual[name]}
