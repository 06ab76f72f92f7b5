"""Reads and writes checkpoints of either kind: one file, or a folder of ZeRO's shards."""

from __future__ import annotations

import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy

from lit_difrl.errors import UserError
from lit_difrl.training import shards


class CheckpointReader(TorchCheckpointIO):
    """Lets any strategy start from either kind."""

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if "://" in str(path):
            return super().load_checkpoint(path, weights_only=weights_only)
        return read(Path(path), weights_only=weights_only)


def read(path: Path, lazily: bool = False, weights_only: bool | None = None) -> dict[str, Any]:
    """In one process, with whole weights. Shards come without the optimizer's state."""
    if path.is_dir():
        return shards.read_checkpoint(path) | {"optimizer_states": []}
    require_whole(path)
    try:
        return torch.load(path, "cpu", weights_only=weights_only, mmap=lazily)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds objects other than tensors and plain values, and loading those can run "
            "code. If you trust the file, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
        ) from error
    except (RuntimeError, OSError, EOFError, ValueError) as error:
        raise _damaged(path) from error


def require_whole(path: Path) -> None:
    if path.is_dir():
        shards.read_checkpoint(path, weights=False)
        return
    try:
        zipfile.ZipFile(path).close()  # its index comes last
    except zipfile.BadZipFile as error:
        raise _damaged(path) from error
    except OSError as error:
        raise UserError(f"Cannot read the checkpoint {path}: {error.strerror}.") from error


def is_whole(path: Path) -> bool:
    try:
        require_whole(path)
    except UserError:
        return False
    return True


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


def _damaged(path: Path) -> UserError:
    return UserError(
        f"{path} is not a whole checkpoint: it is cut short, damaged or another kind of file. "
        "Use an earlier checkpoint, or copy it again."
    )
