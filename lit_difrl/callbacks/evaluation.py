"""Decides when to evaluate, and keeps what `validate`, `test` and continual training report."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Trainer

from lit_difrl.bounds import LimitOrZero, Share
from lit_difrl.callbacks.base import StepCallback
from lit_difrl.errors import UserError, checked, require
from lit_difrl.evaluation import EvaluationOptions, EvaluationResult
from lit_difrl.evaluation.stages import StageMatrix
from lit_difrl.evaluation.summary import check_monitor
from lit_difrl.evaluation.validation import report_validation
from lit_difrl.module import DiffusionRL
from lit_difrl.runs.journal import Journal
from lit_difrl.trainer import loop
from lit_difrl.types import Batch

log = logging.getLogger(__name__)


class Evaluation(StepCallback):
    """Evaluates before training, after each stage and at the end, beside every
    `trainer.val_check_interval` steps. Under `validate` and `test`, saves the rows and prints
    the scores.

    Args:
        before_training: Evaluate the starting model, as step 0.
        monitor: The `eval/...` metric that picks `best/`. null: `eval/accuracy`; `eval/loss`
            for an offline objective; `eval/tokens_per_forward` for a model with a drafter.
        mode: Whether `best/` has the metric's max or min. null: min for a loss or perplexity.
        offline_samples: For an offline objective, how many rows of a set that cannot be graded
            the policy answers, and how many rows the reference model answers.
        thresholds: Add the first decoding again with dynamic unmasking at each of these, named
            like `dynamic-0.9`.
    """

    @checked("evaluation")
    def __init__(
        self,
        before_training: bool = True,
        monitor: str | None = None,
        mode: Literal["max", "min"] | None = None,
        offline_samples: LimitOrZero = 8,
        thresholds: list[Share] | None = None,
    ) -> None:
        self.before_training, self.offline_samples = before_training, offline_samples
        self.monitor, self.mode, self.thresholds = monitor, mode, thresholds or []
        self.stages = StageMatrix()
        self._evaluated: int | None = None
        self._journal: Journal | None = None
        self._warned: set[str] = set()

    def setup(self, trainer: Trainer, module: DiffusionRL, stage: str) -> None:
        if stage == "predict":
            return
        sets, self._journal = module.data.eval_sets, None
        self._prepare_decodings(module)
        if stage == "fit" and self.monitor is not None:
            check_monitor(
                self.monitor,
                sets,
                module.evaluation,
                module.objective.offline,
                "evaluation.monitor",
            )
        if stage == "validate" and not sets:
            advice = "Give it a set, like {gsm8k: {source: gsm8k}}"
            raise UserError(f"data.eval is empty, so there is nothing to validate. {advice}")
        if stage != "fit":
            folder = "test" if stage == "test" else "validate"
            self._journal = Journal(Path(trainer.default_root_dir) / folder)

    def on_evaluation_start(
        self, trainer: Trainer, module: DiffusionRL, options: EvaluationOptions
    ) -> None:
        options.monitor, options.mode = self.monitor, self.mode
        options.offline_samples, options.journal = self.offline_samples, self._journal

    def on_train_start(self, trainer: Trainer, module: DiffusionRL) -> None:
        self._interval = loop.evaluation_interval(trainer)
        last, total = module.data.stream.total_steps, module.total_steps
        if last and total is not None and total != last and trainer.is_global_zero:
            log.warning(
                "trainer.max_steps is %d, and data.stages end at step %d, so the run %s. Set it "
                "to -1 to let the stages set the length.",
                total,
                last,
                "stops short of that" if total < last else "goes on with the last stage's data",
            )

    def on_train_epoch_start(self, trainer: Trainer, module: DiffusionRL) -> None:
        # Not in `on_train_start`, where later callbacks have yet to start.
        step = trainer.global_step
        periodic = self._interval and step % self._interval == 0
        if (periodic or self._is_milestone(module, step)) if step else self.before_training:
            self._catch_up(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, module: DiffusionRL, batch: Batch, _: int
    ) -> None:
        # Lightning's own loop then evaluates, so that its callbacks hear of it, and only once.
        loop.evaluate_every(
            trainer, 1 if self._is_milestone(module, batch.step) else self._interval
        )

    def on_train_end(self, trainer: Trainer, module: DiffusionRL) -> None:
        loop.evaluate_every(trainer, self._interval)
        self._catch_up(trainer)
        if trainer.is_global_zero and module.data.stream.stage_ends:
            self.stages.show()

    def on_evaluation_end(
        self, trainer: Trainer, module: DiffusionRL, result: EvaluationResult
    ) -> None:
        if trainer.is_global_zero:
            self._warn(result, trainer.testing)
        if self._journal:
            source = str(trainer.ckpt_path or module.policy_config.name)
            if trainer.is_global_zero:
                report_validation(result, self._journal, module.policy.tokenizer, source)
            return
        self._evaluated, ends = result.step, module.data.stream.stage_ends
        if ends and result.step in (0, *ends.values()):
            self.stages.add(result)
            module.record(self.stages.metrics())
            if trainer.is_global_zero:
                self.stages.save(Path(trainer.default_root_dir))

    def state_dict(self) -> dict[str, Any]:
        return {"evaluated": self._evaluated, "stages": list(self.stages.rows)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._evaluated, self.stages = state_dict["evaluated"], StageMatrix(state_dict["stages"])

    def _prepare_decodings(self, module: DiffusionRL) -> None:
        decodings = module.evaluation
        needed = (module.data.eval_sets or module.data.test_sets) and not module.objective.offline
        require(
            "model.evaluation",
            (bool(decodings) or not needed, "name a decoding, like {greedy: {temperature: 0}}"),
            *(
                ("/" not in name, f"{name!r} names metrics, so it cannot hold /")
                for name in decodings
            ),
        )
        for first in list(decodings.values())[:1]:
            for threshold in self.thresholds:
                swept = replace(first, unmasking="dynamic", threshold=threshold)
                decodings.setdefault(f"dynamic-{threshold:g}", swept)

    def _is_milestone(self, module: DiffusionRL, step: int) -> bool:
        return step == module.total_steps or step in module.data.stream.stage_ends.values()

    def _catch_up(self, trainer: Trainer) -> None:
        """Evaluate the current step, unless that was done before the checkpoint was saved."""
        if trainer.enable_validation and self._evaluated != trainer.global_step:
            loop.evaluate_now(trainer)

    def _warn(self, result: EvaluationResult, testing: bool) -> None:
        messages = []
        for score in result.scores:
            if count := score.summary["overlong"]:
                messages.append(
                    f"{score.set}, {score.decoding}: {count} samples count as wrong, because their "
                    "prompts exceed data.max_prompt_tokens, or the model's context less "
                    "max_new_tokens"
                )
            if failure := next((s.grade.failure for s in score.samples if s.grade.failure), None):
                messages.append(
                    f"{score.set}: a grader failed. A time-out counts as wrong, and any other "
                    f"failure is left out of accuracy: {failure!r:.200}"
                )
        if self.monitor and result.monitored is None and not testing:
            messages.append(f"evaluation.monitor: {self.monitor} has no value, so best/ stays put")
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                log.warning("%s", message)
