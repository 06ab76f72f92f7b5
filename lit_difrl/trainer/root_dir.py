"""Moves a Trainer's folder, for which Lightning has no setter."""

from pathlib import Path

from lightning.pytorch import Trainer


def set_root_dir(trainer: Trainer, folder: Path) -> None:
    trainer._default_root_dir = str(folder)  # type: ignore[attr-defined]
