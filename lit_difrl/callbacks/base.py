"""The hooks that let a callback see inside a step."""

from __future__ import annotations

from lightning.pytorch import Callback, Trainer

from lit_difrl.evaluation import EvaluationOptions, EvaluationResult
from lit_difrl.module import DiffusionRL
from lit_difrl.types import Batch, Sample, UpdateResult


class StepCallback(Callback):
    """A Lightning callback with hooks inside the step. Each is called on every rank.

    A hook may change a setting of the module, set `sample.dropped` or `sample.grade`, log with
    `module.record`, or set `trainer.should_stop`, which on any rank stops them all at the end
    of the step. What `state_dict` returns is saved with the run and restored on resume.
    """

    def on_rollout_end(self, trainer: Trainer, module: DiffusionRL, samples: list[Sample]) -> None:
        """This rank's share of the rollout, not yet graded. A dropped sample is not graded."""

    def on_grading_end(self, trainer: Trainer, module: DiffusionRL, samples: list[Sample]) -> None:
        """The samples of all ranks, with their grades."""

    def on_update_end(self, trainer: Trainer, module: DiffusionRL, update: UpdateResult) -> None:
        """One of the step's updates is done."""

    def on_evaluation_start(
        self, trainer: Trainer, module: DiffusionRL, options: EvaluationOptions
    ) -> None:
        """An evaluation is about to run, with these options."""

    def on_evaluation_end(
        self, trainer: Trainer, module: DiffusionRL, result: EvaluationResult
    ) -> None:
        """Every set has been scored under every decoding."""

    def on_data_epoch_end(self, trainer: Trainer, module: DiffusionRL, batch: Batch) -> None:
        """The step that finished a pass over the training data is done."""

    def on_poll(self, trainer: Trainer, module: DiffusionRL) -> None:
        """Called often while this rank samples or grades. Ranks differ in how often."""

    def on_interruption(self, trainer: Trainer, module: DiffusionRL, cause: Exception) -> None:
        """A stop has abandoned the step under way. No `on_train_end` follows."""
