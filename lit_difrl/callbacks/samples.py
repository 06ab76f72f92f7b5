"""Keeps what the model wrote."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from lightning.pytorch import Trainer

from lit_difrl.bounds import Limit, LimitOrZero
from lit_difrl.callbacks.base import StepCallback
from lit_difrl.errors import checked
from lit_difrl.evaluation import EvaluationResult
from lit_difrl.evaluation.result import score_records
from lit_difrl.module import DiffusionRL
from lit_difrl.runs.samples import Line, forget_samples_after, sample_record, write_samples
from lit_difrl.types import Sample

log = logging.getLogger(__name__)

_COLUMNS = ("id", "prompt", "response", "answer", "extracted", "reward", "stop_reason", "reason")


class Samples(StepCallback):
    """Writes every evaluation's responses, and some rollouts, to `samples/` in the run folder.

    Args:
        every_n_steps: Keep rollouts of the first step and of every n-th. 0: of none.
        rollouts: How many of such a step's rollouts to keep. null: all.
        table_rows: Rows for each set and decoding in a logger's tables, such as wandb's.
    """

    @checked("samples")
    def __init__(
        self,
        every_n_steps: LimitOrZero = 10,
        rollouts: Limit | None = 16,
        table_rows: LimitOrZero = 32,
    ) -> None:
        self.every_n_steps, self.rollouts, self.table_rows = every_n_steps, rollouts, table_rows

    def on_train_start(self, trainer: Trainer, module: DiffusionRL) -> None:
        if trainer.is_global_zero:
            forget_samples_after(Path(trainer.default_root_dir), trainer.global_step)

    def on_grading_end(self, trainer: Trainer, module: DiffusionRL, samples: list[Sample]) -> None:
        step, every = trainer.global_step + 1, self.every_n_steps
        if not (trainer.is_global_zero and every and (step == 1 or step % every == 0)):
            return
        kept = [sample for sample in samples if sample.origin == "rollout"][: self.rollouts]
        if kept:
            policy = module.policy
            grid = {"block_size": policy.block_size, "full_attention": policy.full_attention}
            shared = {"settings": asdict(module.rollout) | grid}
            lines = [sample_record(s, policy.tokenizer, regradable=False) | shared for s in kept]
            write_samples(Path(trainer.default_root_dir), "rollout", step, lines)
            self._log_table(trainer, "samples/rollout", step, lines)

    def on_evaluation_end(
        self, trainer: Trainer, module: DiffusionRL, result: EvaluationResult
    ) -> None:
        if not (trainer.is_global_zero and trainer.state.fn == "fit"):
            return
        tokenizer, scores = module.policy.tokenizer, result.scores
        write_samples(
            Path(trainer.default_root_dir), "eval", result.step, score_records(scores, tokenizer)
        )
        for score in scores:
            if score.model == "policy":
                key = f"samples/{score.set}/{score.decoding}"
                self._log_table(trainer, key, result.step, score_records([score], tokenizer))

    def _log_table(self, trainer: Trainer, key: str, step: int, lines: Iterable[Line]) -> None:
        loggers = [logger for logger in trainer.loggers if hasattr(logger, "log_table")]
        shown = islice(lines, self.table_rows if loggers else 0)
        if rows := [[line[column] for column in _COLUMNS] for line in shown]:
            try:
                for logger in loggers:
                    logger.log_table(key, columns=list(_COLUMNS), data=rows, step=step)
            except Exception as error:  # a logger's client may raise anything
                log.warning("The table %s was not logged: %r", key, error)
