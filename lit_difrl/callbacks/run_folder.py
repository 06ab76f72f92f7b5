"""Claims the folder that `fit` runs in."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import SoftFileLease
from lightning.pytorch import Callback, Trainer

from lit_difrl.errors import UserError
from lit_difrl.module import DiffusionRL
from lit_difrl.runs import folder as folders
from lit_difrl.runs.files import PARENT_JSON
from lit_difrl.runs.lock import lock_folder
from lit_difrl.runs.metrics import MetricsFile
from lit_difrl.trainer import saved_state
from lit_difrl.trainer.root_dir import set_root_dir


class RunFolder(Callback):
    """Agrees on the folder and locks it. Writes to it only once every check has passed.

    Args:
        metrics: The logger, whose folder is the one wanted.
        new: The folder's name was made up, so it may change to be unique.
        start: The checkpoint that this rank is about to load.
        resuming: `--ckpt_path last` was given.
        config: Gives the text of config.yaml, for the folder agreed on.
    """

    def __init__(
        self,
        metrics: MetricsFile,
        new: bool,
        start: Path | None,
        resuming: bool,
        config: Callable[[Path], str],
    ) -> None:
        self._metrics, self._new, self._config = metrics, new, config
        self._start, self._resuming = start, resuming
        self._lock: SoftFileLease | None = None
        self._created: list[Path] = []

    def setup(self, trainer: Trainer, module: DiffusionRL, stage: str) -> None:
        problem = None
        if trainer.is_global_zero:
            try:
                self._claim()
            except UserError as error:
                problem = str(error)
            except OSError as error:
                problem = self._unwritable(error)
        decided = (self._metrics.folder, self._start, problem)
        self._metrics.folder, start, problem = trainer.strategy.broadcast(decided)
        if problem:
            raise UserError(problem)
        if (start and start.name) != (self._start and self._start.name):
            raise UserError(
                f"Rank 0 starts from {start}, but rank {trainer.global_rank} from {self._start}. "
                "Put the run folder on a file system that all nodes share."
            )
        set_root_dir(trainer, self._metrics.folder)

    def on_fit_start(self, trainer: Trainer, module: DiffusionRL) -> None:
        folder, step = self._metrics.folder, trainer.global_step
        if trainer.is_global_zero:
            try:
                folders.remove_leftovers(folder)
                resume = saved_state.is_resume(trainer)
                if self._start and not resume:
                    PARENT_JSON.write(folder, checkpoint=str(self._start))
                self._metrics.open(step if resume else None)
                folders.save_config(folder, self._config(folder), step)
            except OSError as error:
                raise UserError(self._unwritable(error)) from error

    def release(self) -> None:
        """A job that was refused leaves no folder behind."""
        if self._lock:
            self._lock.release()
        with suppress(OSError):
            for folder in self._created:
                folder.rmdir()

    def _claim(self) -> None:
        folder = self._metrics.folder
        self._created = [parent for parent in folder.parents if not parent.exists()]
        if self._new:
            folder = self._metrics.folder = folders.create_new(folder)
            self._created.insert(0, folder)
        elif not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            self._created.insert(0, folder)
        if folder.is_dir():
            self._lock = lock_folder(folder)
        folders.require_free(folder, self._start, self._resuming)

    def _unwritable(self, error: OSError) -> str:
        return (
            f"Cannot write in the run folder {self._metrics.folder}: {error.strerror or error}. "
            "Fix that, or choose another --trainer.default_root_dir."
        )
