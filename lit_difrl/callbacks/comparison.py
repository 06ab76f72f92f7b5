"""Ends a run by measuring the model that it made."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from lit_difrl.bounds import Limit
from lit_difrl.display.commands import short_path
from lit_difrl.errors import Interrupted, checked
from lit_difrl.evaluation.comparison import compare, plan
from lit_difrl.evaluation.comparison_table import save_comparison
from lit_difrl.module import DiffusionRL
from lit_difrl.runs.files import FINAL, final_step
from lit_difrl.trainer.watchdog import asked_to_stop

log = logging.getLogger(__name__)


class Comparison(Callback):
    """Runs `lit-difrl compare` on `final/`, and writes `comparison.json` for `Progress` to print.

    Args:
        prompts: How many, from the start of the first set of `data.eval`.
        max_new_tokens: The longest response.
        against: Models for the table's first rows, such as a student's teacher.
    """

    @checked("comparison")
    def __init__(
        self,
        prompts: Limit = 4,
        max_new_tokens: Limit = 64,
        against: list[str | Path] | None = None,
    ) -> None:
        self.prompts, self.against = prompts, list(map(str, against or ()))
        self._choices = {"max_new_tokens": [max_new_tokens]}
        self._interrupted = False

    def setup(self, trainer: Trainer, module: DiffusionRL, stage: str) -> None:
        self._interrupted = False
        plan(self.against, self._choices)  # A wrong name is refused before any training.

    def on_interruption(self, trainer: Trainer, module: DiffusionRL, cause: Exception) -> None:
        self._interrupted = True

    def on_fit_end(self, trainer: Trainer, module: DiffusionRL) -> None:
        folder, step = Path(trainer.default_root_dir), trainer.global_step
        if self._interrupted or not trainer.is_global_zero or final_step(folder) != step:
            return
        data, final = module.data, short_path(folder / FINAL)
        if not data.eval_sets:
            log.warning("There is no comparison, because data.eval has no prompts for it.")
            return
        unseen = data.eval_sets[0]
        log.info("Timing %s on the first prompts of %s.", final, unseen.name)
        try:
            table = compare(
                plan([*self.against, final], self._choices),
                unseen.rows[: self.prompts],
                device=trainer.strategy.root_device,
                grader_workers=data.grader_workers,
                track=partial(_until_stopped, trainer),
            )
            save_comparison(folder, step, unseen.name, table)
        except Interrupted:
            log.warning("The comparison was abandoned. The model is saved.")
        except Exception as error:  # a table is never worth a run
            log.warning("The comparison failed, but the model is saved: %r", error)


def _until_stopped(trainer: Trainer, turns: Sequence[Any]) -> Iterator[Any]:
    for turn in turns:
        if asked_to_stop(trainer):
            raise Interrupted
        yield turn
