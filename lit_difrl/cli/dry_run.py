"""`fit --dry-run`: the start of a real fit, in one process on the CPU, that writes no run."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from lit_difrl.callbacks.checkpoints import Checkpoints
from lit_difrl.callbacks.progress import summary
from lit_difrl.cli.command import Command
from lit_difrl.data.encoding import encode_prompt
from lit_difrl.display.commands import short_path
from lit_difrl.display.tables import print_facts
from lit_difrl.errors import UserError
from lit_difrl.module import DiffusionRL
from lit_difrl.runs import checkpoint_files
from lit_difrl.runs import folder as folders
from lit_difrl.trainer import saved_state

_ONE_CPU: dict[str, Any] = {
    "accelerator": "cpu",
    "strategy": "auto",
    "devices": 1,
    "num_nodes": 1,
    "plugins": None,
    "profiler": None,
    "logger": False,
    "enable_progress_bar": False,
}
"""Trainer settings for a login node, which has none of the job's devices."""


def dry_run(command: Command, folder: Path, start: Path | None, callbacks: list[Callback]) -> None:
    folders.require_free(folder, start, command.config.ckpt_path == "last")
    precision = command.config.trainer.precision
    trainer = command.build_trainer(
        **_ONE_CPU,
        precision="bf16-mixed" if precision == "bf16-true" else precision,
        default_root_dir=folder,
        callbacks=[DryRun(start), *(c for c in callbacks if not isinstance(c, ProgressBar))],
    )
    with suppress(_Checked):
        trainer.fit(command.model, datamodule=command.datamodule)


class _Checked(Exception):
    """Leaves `fit` before its first step."""


class DryRun(Callback):
    """Goes first among the callbacks, so that it ends the fit before any other writes."""

    def __init__(self, start: Path | None) -> None:
        self._start = start

    def on_fit_start(self, trainer: Trainer, module: DiffusionRL) -> None:
        folder, data = Path(trainer.default_root_dir), module.data
        firsts = [s.rows[0] for s in (*data.eval_sets, *data.test_sets)]
        for row in [*data.stream.batch(1).rows, *firsts]:
            encode_prompt(module.policy.tokenizer, row)
        step = self._check_start(module, folder)
        facts = summary(trainer, module)
        del facts["Run folder"]
        facts["Objective"] = type(module.objective).__name__  # the job's devices are not here
        start = f"{short_path(self._start)}, after step {step}" if self._start else "afresh"
        facts |= {"Start": start, "Disk": _check_disk(trainer, module, folder)}
        print_facts(facts)
        print("\nModels, data and graders are fetched and checked. Nothing was trained.")
        raise _Checked

    def _check_start(self, module: DiffusionRL, folder: Path) -> int:
        if (path := self._start) is None:
            return 0
        checkpoint = checkpoint_files.peek(path)
        checkpoint_files.own_state(checkpoint, path)["layout"] = None  # the job's ranks are unknown
        resuming = checkpoint_files.lies_in(path, folder)
        saved_state.check(checkpoint, module.identity(), module.make_optimizer, path, resuming)
        return checkpoint["global_step"]


def _check_disk(trainer: Trainer, module: DiffusionRL, folder: Path) -> str:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not os.access(existing, os.W_OK):
        raise UserError(f"Cannot write in {existing}. Choose another --trainer.default_root_dir.")
    needed, free = _bytes_needed(trainer, module), shutil.disk_usage(existing).free
    saved = (folder / name for name in (folders.CHECKPOINTS, folders.SNAPSHOTS, "best", "final"))
    held = sum(path.stat().st_size for part in saved for path in part.rglob("*"))
    figures = f"about {needed / 1e9:.3g} GB at the peak, with {free / 1e9:,.1f} GB free"
    if needed > free + held:
        raise UserError(
            f"The run needs {figures} in {existing}. Free some space, lower checkpoints.keep, or "
            "choose another --trainer.default_root_dir."
        )
    return figures


def _bytes_needed(trainer: Trainer, module: DiffusionRL) -> int:
    """With fp32 weights, and Adam's two moments. A save briefly holds the old beside the new."""
    saver, steps = trainer.checkpoint_callback, module.total_steps or 0
    if not isinstance(saver, Checkpoints):
        return 0
    model = 4 * sum(weight.numel() for weight in module.policy.parameters())
    checkpoint = sum(w.numel() * (12 if w.requires_grad else 4) for w in module.parameters())
    interval = saver.every_n_steps or trainer.val_check_interval
    kept = saver.keep or (steps // interval if isinstance(interval, int) else 0) + 1
    snapshots = steps // saver.snapshot_every_n_steps if saver.snapshot_every_n_steps else 0
    return (kept + 1) * checkpoint + (2 + snapshots) * model
