"""Makes Lightning's loop count rollouts: its limits, its step counter, logging and resuming.

Batches, and so epochs, are a function of the step. So the step is all the loop state that a
checkpoint needs.
"""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_difrl.bounds import NO_LIMIT, Bounds, Count, Margin
from lit_difrl.data.stream import steps_in
from lit_difrl.errors import Interrupted, UserError, nearest, require, require_bounds
from lit_difrl.trainer.checkpoint_io import CheckpointReader
from lit_difrl.training.ranks import Ranks

_log = logging.getLogger(__name__)

_DEFAULT_MAX_EPOCHS = 1000
"""What Lightning puts in place of no limit at all."""
TRAINER_BOUNDS = {
    **dict.fromkeys(("max_steps", "min_steps"), Annotated[float, Bounds(-1, math.inf)]),
    **dict.fromkeys(("max_epochs", "min_epochs"), Annotated[float, Bounds(-1)]),
    "val_check_interval": Annotated[float, Bounds(0)],
    "check_val_every_n_epoch": Annotated[float, Bounds(0)],
    "limit_val_batches": Margin,
    "limit_test_batches": Margin,
    "log_every_n_steps": Margin,
    "fast_dev_run": Annotated[int, Bounds(0, NO_LIMIT)],
    "max_time": dict[str, Annotated[float, Bounds(0, 1e8)]],
    "num_nodes": Count,
    "devices": Annotated[int, Bounds(-1, 1000)],
}
"""Of the numbers that we read, or that Lightning would trip over."""


class _Loop(_FitLoop):
    """Runs the start and end hooks even with no step left, to complete an interrupted ending."""

    ranks: Ranks
    check_ending: Callable[[], None]
    """May refuse to end the run, before any callback writes final/."""

    @property
    def skip(self) -> bool:
        return False

    def run(self) -> None:
        """All ranks are interrupted together, with the weights of a whole step, so can save."""
        try:
            super().run()
        except Interrupted as cause:
            self.trainer.training = True
            self.trainer.lightning_module.train()
            call_hook(self.trainer, "on_interruption", cause)
        except (RuntimeError, MisconfigurationException) as error:
            logged = list(self.trainer.callback_metrics)
            for owner, name in monitors(self.trainer).items():
                if name not in logged and name in str(error):
                    close = nearest(name, logged)
                    message = f"{owner}: {name!r} has not been logged. The nearest are {close}"
                    raise UserError(message) from None
            raise

    def on_run_start(self) -> None:
        trainer: Any = self.trainer
        epochs = trainer.datamodule.stream.epochs_ended(trainer.global_step)
        _set(self.epoch_progress.total, epochs)
        _set(self.epoch_progress.current, epochs)
        super().on_run_start()
        # Lightning logs `self.log` values against this, and adds one after each step.
        self.epoch_loop._batches_that_stepped = trainer.global_step + 1

    def on_advance_start(self) -> None:
        super().on_advance_start()
        agree_to_stop(self.trainer, self.ranks)

    def on_advance_end(self) -> None:
        super().on_advance_end()
        agree_to_stop(self.trainer, self.ranks)

    def on_run_end(self) -> None:
        if not is_dev_run(self.trainer):
            self.check_ending()
        super().on_run_end()


def call_hook(trainer: Trainer, name: str, *arguments: Any) -> None:
    """Call one of `StepCallback`'s hooks on each callback that has it."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if hook := getattr(callback, name, None):
            hook(trainer, trainer.lightning_module, *arguments)


def global_seed() -> int:
    """What `seed_everything` was given, which Lightning keeps only in the environment."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def is_dev_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def total_steps(trainer: Trainer) -> int | None:
    """The first of `max_steps` and `max_epochs`, or else the stages' end. None: open-ended."""
    if trainer.state.fn != TrainerFn.FITTING:
        return None if trainer.max_steps == -1 else trainer.max_steps
    stream = trainer.datamodule.stream  # type: ignore[attr-defined]
    limits = [] if trainer.max_steps == -1 else [min(trainer.max_steps, NO_LIMIT)]
    if trainer.max_epochs not in (None, -1) and not (stream.total_steps or is_dev_run(trainer)):
        limits.append(steps_in(trainer.max_epochs, stream.steps_per_epoch))
    return min(limits, default=stream.total_steps)


def check_numbers(trainer: Trainer) -> None:
    settings = {name: getattr(trainer, name, None) for name in TRAINER_BOUNDS}
    require_bounds("trainer", TRAINER_BOUNDS, settings)


def prepare(trainer: Trainer, stage: str, ranks: Ranks, check_ending: Callable[[], None]) -> None:
    """Restate the trainer's limits and intervals in steps."""
    _check_evaluation(trainer, stage)
    trainer.num_sanity_val_steps = 0
    for evaluating in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        evaluating.inference_mode = False
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = CheckpointReader()
    if stage != "fit":
        return
    stream = trainer.datamodule.stream  # type: ignore[attr-defined]
    if not is_dev_run(trainer):
        _check_limits(trainer, staged=stream.total_steps is not None)
    fit_loop, total = trainer.fit_loop, total_steps(trainer)
    fit_loop.__class__ = _Loop
    vars(fit_loop).update(ranks=ranks, check_ending=check_ending)
    fit_loop.epoch_loop.max_steps = -1 if total is None else total
    if fit_loop.min_epochs and not trainer.min_steps:  # `min_steps` brings a `min_epochs` of 1
        fit_loop.epoch_loop.min_steps = steps_in(fit_loop.min_epochs, stream.steps_per_epoch)
    fit_loop.min_epochs = 0
    if stream.total_steps or is_dev_run(trainer):
        fit_loop.max_epochs = -1
    elif fit_loop.max_epochs is not None:  # Lightning takes no float, and `total` has the fraction
        fit_loop.max_epochs = math.ceil(fit_loop.max_epochs)
    if is_dev_run(trainer):
        trainer.val_check_interval = total or 1
    elif isinstance(interval := getattr(trainer, "val_check_interval", None), float):
        epochs = interval * (trainer.check_val_every_n_epoch or 1)
        trainer.val_check_interval = max(1, steps_in(epochs, stream.steps_per_epoch))
    trainer.check_val_every_n_epoch = None
    for stopper in trainer.early_stopping_callbacks:
        if stopper.monitor.startswith("eval/"):  # a pass may end with no new score
            stopper._check_on_train_epoch_end = False


def finish_step(trainer: Trainer, ranks: Ranks) -> None:
    """Count one step, however many optimizer updates it had."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()
    agree_to_stop(trainer, ranks)


def agree_to_stop(trainer: Trainer, ranks: Ranks) -> None:
    """Stop all ranks if any wants to. A collective."""
    trainer.should_stop = any(ranks.gather(bool(trainer.should_stop)))


def evaluation_interval(trainer: Trainer) -> float | None:
    return trainer.val_check_batch


def evaluate_every(trainer: Trainer, steps: float | None) -> None:
    trainer.val_check_batch = steps


def evaluation_follows(trainer: Trainer) -> bool:
    """Whether Lightning is about to evaluate the step that has just ended."""
    fit_loop = trainer.fit_loop
    assert fit_loop._data_fetcher is not None
    due = fit_loop.epoch_loop._should_check_val_fx(fit_loop._data_fetcher)
    return due and not fit_loop.epoch_loop.val_loop.skip


def evaluate_now(trainer: Trainer) -> None:
    """Between steps, as Lightning does after one, so that its callbacks hear of it."""
    # They may watch a metric of training, which has none yet.
    strict = [callback for callback in trainer.early_stopping_callbacks if callback.strict]
    for callback in strict:
        callback.strict = False
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True
    for callback in strict:
        callback.strict = True


def monitors(trainer: Trainer) -> dict[str, str]:
    """The metrics that Lightning's own callbacks need, each under a name for its callback."""
    stoppers = [callback for callback in trainer.early_stopping_callbacks if callback.strict]
    watching: list[Any] = [*stoppers, *trainer.checkpoint_callbacks]
    names = [(type(c).__name__, getattr(c, "monitor", None)) for c in watching]
    return {f"{kind}(monitor={name!r})": name for kind, name in names if name}


def log(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """Give metrics to every logger and to monitoring callbacks, for the step under way or done."""
    values = {name: float(value) for name, value in metrics.items()}
    trainer.callback_metrics.update(
        {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
    )
    if not (values and trainer.is_global_zero):
        return
    step = max(trainer.global_step, trainer.fit_loop.epoch_loop.batch_progress.total.ready)
    for logger in trainer.loggers:
        try:
            logger.log_metrics(dict(values), step)
            logger.save()
        except Exception as error:  # a full disk or a lost connection must not end days of training
            _log.warning("%s could not log step %d: %s", type(logger).__name__, step, error)


def restore(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    # Lightning's own loop state would replay or skip an evaluation, by where the save fell.
    checkpoint.pop("loops", None)
    checkpoint["epoch"] = 0  # `_Loop` counts them from the step
    step, epoch_loop = checkpoint["global_step"], trainer.fit_loop.epoch_loop
    updates, batches = epoch_loop.manual_optimization.optim_step_progress, epoch_loop.batch_progress
    _set(updates.total, step)
    _set(batches.total, step)
    epoch_loop._batches_that_stepped = step


def _set(counter: Any, count: int) -> None:
    vars(counter).update(dict.fromkeys(vars(counter), count))


def _check_evaluation(trainer: Any, stage: str) -> None:
    name = "limit_test_batches" if stage == "test" else "limit_val_batches"
    if stage == "predict" or not 0 < getattr(trainer, name) < 1:
        return
    data = trainer.datamodule
    if data.test_dataloader() if stage == "test" else data.val_dataloader():
        raise UserError(
            f"trainer: {name} cannot be a fraction, since evaluation is one batch. 0 turns it "
            "off. To shorten it, give its sources a limit"
        )


def _check_limits(trainer: Trainer, staged: bool) -> None:
    whole = isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
    require(
        "trainer",
        (
            whole and not trainer.overfit_batches,  # type: ignore[attr-defined]
            "limit_train_batches and overfit_batches do not apply. Set trainer.max_steps, or give "
            "a data source a limit",
        ),
        (
            not staged or trainer.max_epochs in (None, -1, _DEFAULT_MAX_EPOCHS),
            "max_epochs does not apply to data.stages. Give each stage its own epochs or steps",
        ),
        (
            getattr(trainer, "val_check_interval", None) != 0,
            "val_check_interval must be above 0. To evaluate nothing, set `data.eval: null`",
        ),
    )
