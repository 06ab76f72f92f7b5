"""A ZeRO checkpoint: a folder with DeepSpeed's shards and, once, the rest of the run's state."""

from __future__ import annotations

import io
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_difrl.errors import UserError
from lit_difrl.ranks import Ranks

STATE = "state.pt"
TAG = "checkpoint"


def save(engine: Any, checkpoint: dict[str, Any], folder: Path, ranks: Ranks) -> None:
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


def read_checkpoint(folder: str | Path, weights: bool = True) -> dict[str, Any]:
    """Lightning's checkpoint, in one process: with whole weights, and without the optimizer."""
    folder = Path(folder)
    advice = "Use an earlier checkpoint, or copy the whole folder again."
    try:
        checkpoint = torch.load(folder / STATE, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged archive can fail in many ways
        raise UserError(
            f"{folder} is not a whole checkpoint: cannot read {STATE}. {advice}"
        ) from error
    for name, size in checkpoint["shards"].items():
        file = folder / TAG / name
        if not file.is_file() or file.stat().st_size != size:
            raise UserError(
                f"{folder} is not a whole checkpoint: {name} is missing or cut short. {advice}"
            )
    if weights:
        checkpoint["state_dict"] = _whole_weights(folder)
    return checkpoint


def _whole_weights(folder: Path) -> dict[str, Tensor]:
    """Trained weights come from the optimizer's fp32 copy, whatever the run's precision."""
    if find_spec("deepspeed") is None:
        raise UserError(f"Reading {folder} needs DeepSpeed: pip install 'lit-difrl[deepspeed]'")
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        weights = get_fp32_state_dict_from_zero_checkpoint(str(folder), TAG)
    unsharded = folder / TAG / "mp_rank_00_model_states.pt"
    if unsharded.exists():  # at stage 1, frozen weights are only here
        weights = torch.load(unsharded, "cpu", weights_only=False, mmap=True)["module"] | weights
    return {name: tensor.detach() for name, tensor in weights.items()}
