"""What a checkpoint holds beside Lightning's weights, optimizer and callbacks."""

from __future__ import annotations

import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.trainer.states import TrainerFn

from lit_difrl.errors import UserError

if TYPE_CHECKING:
    from lit_difrl.module import DiffusionRL

log = logging.getLogger(__name__)

KEY = "lit_difrl"
FORMAT_VERSION = 1
HOW_TO_FORK = "fork the run by adding `--trainer.default_root_dir NEW_FOLDER --ckpt_path CKPT`"


def collect(module: DiffusionRL, seed: int) -> dict[str, Any]:
    """Plain values and tensors only, so that loading them runs no code."""
    trainer, config = module.trainer, module.policy_config
    frozen = module.objective.frozen_models()
    return {
        "format": FORMAT_VERSION,
        "layout": layout(trainer),
        "seed": seed,
        "policy": asdict(config) | {"name": _located(config.name)},
        "data": _data_identity(module) if trainer.state.fn == TrainerFn.FITTING else None,
        "updater": module.updater.state_dict(),
        "frozen": {name: model.state_dict() for name, model in frozen.items()},
        "metrics": {name: float(value) for name, value in module.metrics.items()},
    }


def apply(module: DiffusionRL, checkpoint: dict[str, Any]) -> None:
    """Check that the run can go on from `checkpoint`, and restore it. All ranks must call this."""
    trainer = module.trainer
    state = read(checkpoint, trainer.ckpt_path or "The checkpoint")
    if trainer.state.fn != TrainerFn.FITTING:
        return
    _check_data(module, state["data"] or {})
    module.updater.load_state_dict(state["updater"])
    module.metrics.update(state["metrics"])
    for name, model in module.objective.frozen_models().items():
        model.load_state_dict(state["frozen"].get(name), module.policy, module.backend.gather)


def read(checkpoint: Any, path: object) -> dict[str, Any]:
    """Our part of a checkpoint, if this version can use it."""
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise UserError(f"{path} is not a checkpoint of lit-difrl.")
    if (version := checkpoint[KEY]["format"]) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, and this lit-difrl reads up to {FORMAT_VERSION}. "
            "Upgrade lit-difrl."
        )
    return checkpoint[KEY]


def layout(trainer: Trainer) -> dict[str, int] | None:
    """How the optimizer's state is sharded. None: it is whole, and any number of ranks loads it."""
    strategy = trainer.strategy
    if not isinstance(strategy, DeepSpeedStrategy):
        return None
    zero = (strategy.config or {}).get("zero_optimization", {})
    return {"zero_stage": int(zero.get("stage", 0)), "ranks": trainer.world_size}


def _located(name: str) -> str:
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def _data_identity(module: DiffusionRL) -> dict[str, Any]:
    data = module.data
    return {"fingerprint": data.stream.fingerprint, "prompts_per_step": data.prompts_per_step}


def _check_data(module: DiffusionRL, saved: dict[str, Any]) -> None:
    """The place in the data is the step times the batch size, so it holds only if both stay."""
    now, trainer = _data_identity(module), module.trainer
    if saved.get("fingerprint", now["fingerprint"]) != now["fingerprint"]:
        change = "The training data (data.train or data.stages, or a file they name) has changed"
    elif (size := saved.get("prompts_per_step")) not in (None, now["prompts_per_step"]):
        change = f"data.prompts_per_step has changed from {size} to {now['prompts_per_step']}"
    else:
        return
    path = trainer.ckpt_path
    if path and Path(path).resolve().is_relative_to(Path(trainer.default_root_dir).resolve()):
        raise UserError(
            f"{change} since {path} was saved, so the run would lose its place in the data. "
            f"Undo the change, or {HOW_TO_FORK}."
        )
    if trainer.is_global_zero:
        log.warning("%s, so this fork does not keep its parent's place in the data.", change)
