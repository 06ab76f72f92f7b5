"""Has Lightning and DeepSpeed write a checkpoint, and read one of either kind."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy

from lit_difrl.runs import checkpoint_files
from lit_difrl.runs.shards import STATE, TAG
from lit_difrl.training.ranks import Ranks


class CheckpointReader(TorchCheckpointIO):
    """Lets any strategy start from either kind."""

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if "://" in str(path):
            return super().load_checkpoint(path, weights_only=weights_only)
        return checkpoint_files.read(Path(path), weights_only=weights_only)


def write(trainer: Trainer, path: Path) -> None:
    """Write the run's state through to the disk. All ranks must call this; any may fail alone."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    if isinstance(trainer.strategy, DeepSpeedStrategy):
        trainer.strategy.save_checkpoint(checkpoint, path)
        if trainer.local_rank == 0:
            for shard in path.rglob("*.pt"):
                with shard.open("rb+") as file:
                    os.fsync(file.fileno())
    elif trainer.is_global_zero:
        # Not through Lightning, which first makes two copies of the file in memory.
        with path.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch hides a full disk behind its own complaint
                raise error.__context__ or error from None
            file.flush()
            os.fsync(file.fileno())


def save_shards(engine: Any, checkpoint: dict[str, Any], folder: Path, ranks: Ranks) -> None:
    """Write Lightning's `checkpoint` and the shards. A failure on one rank is raised on all."""
    failures: list[str] = []

    def deferred(write: Any) -> Any:
        def attempt(*args: Any, **kwargs: Any) -> None:
            try:
                write(*args, **kwargs)
            except (OSError, RuntimeError) as error:  # torch reports a full disk as RuntimeError
                failures.append(f"rank {ranks.rank}: {error}")

        return attempt

    def agree() -> None:
        if failed := ranks.concatenate(failures):
            raise OSError(f"Cannot write {folder} ({failed[0]})")

    deferred((folder / TAG).mkdir)(parents=True, exist_ok=True)
    agree()
    # DeepSpeed has barriers between its writes, so a rank that raised would strand the others.
    writer = engine.checkpoint_engine
    writer.save = deferred(writer.save)
    engine._copy_recovery_script = lambda folder: None  # `lit-difrl export` does that job
    try:
        engine.save_checkpoint(folder, TAG, save_latest=False)
    finally:
        del writer.save
    agree()
    if ranks.rank == 0:
        state = {k: v for k, v in checkpoint.items() if k not in ("state_dict", "optimizer_states")}
        sizes = {file.name: file.stat().st_size for file in (folder / TAG).iterdir()}
        deferred(torch.save)(state | {"shards": sizes}, folder / STATE)
    agree()
