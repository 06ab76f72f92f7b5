"""What a checkpoint holds beside Lightning's weights, optimizer and callbacks."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import OptimizerCallable
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_only

from lit_difrl.data.datamodule import DataModule
from lit_difrl.errors import UserError
from lit_difrl.policy import PolicyConfig
from lit_difrl.policy.model import whole_shape
from lit_difrl.runs.checkpoint_files import (
    FORMAT_VERSION,
    lies_in,
    optimizer_settings,
    own_state,
)
from lit_difrl.trainer.optimizer_changes import trial_optimizer, unfit_changes
from lit_difrl.training.objective import Objective

log = logging.getLogger(__name__)

HOW_TO_FORK = "fork the run by adding `--trainer.default_root_dir NEW_FOLDER --ckpt_path CKPT`"

Change = tuple[str, str, str]
"""What has changed, why a resume is refused, and what a fork does."""


State = dict[str, Any]
"""Plain values and tensors only, so that loading them runs no code."""


def identify(
    trainer: Trainer,
    seed: int,
    config: PolicyConfig,
    parts: dict[str, torch.nn.Module],
    optimizer: OptimizerCallable,
) -> State:
    """What a job must share with a checkpoint, to go on from it."""
    folder, data = Path(config.name).expanduser(), None
    if trainer.state.fn == TrainerFn.FITTING:
        rows: DataModule = trainer.datamodule  # type: ignore[attr-defined]
        data = {"fingerprint": rows.stream.fingerprint, "prompts_per_step": rows.prompts_per_step}
    name = str(folder.resolve()) if folder.is_dir() else config.name
    return {
        "format": FORMAT_VERSION,
        "layout": layout(trainer),
        "seed": seed,
        "policy": asdict(config) | {"name": name},
        "shapes": {name: shapes(part) for name, part in parts.items()},
        "optimizer": type(trial_optimizer(optimizer)).__name__,
        "data": data,
    }


def admit(
    trainer: Trainer,
    checkpoint: dict[str, Any],
    now: State,
    objective: Objective,
    optimizer: OptimizerCallable,
) -> State:
    """Refuse `checkpoint`, or cut it down to what this job can use. Gives our part of it."""
    path = trainer.ckpt_path or "The checkpoint"
    saved = own_state(checkpoint, path)
    if trainer.state.fn != TrainerFn.FITTING:
        _check_policy(saved, now, path)
        checkpoint.pop("callbacks", None)
    elif change := check(checkpoint, now, optimizer, path, is_resume(trainer)):
        if "state_dict" not in checkpoint:
            raise UserError(
                f"{change}, so the shards of {path} do not fit. Undo the change, or start a new "
                "run from the model that `lit-difrl export` makes of them."
            )
        checkpoint["optimizer_states"] = []
    # An objective's own weights, such as a value model, come along only if it has the same.
    if saved["shapes"]["objective"] != now["shapes"]["objective"]:
        kept = {k: w for k, w in checkpoint["state_dict"].items() if not k.startswith("objective.")}
        checkpoint["state_dict"] = kept | objective.state_dict(prefix="objective.")
    return saved


def check(
    checkpoint: dict[str, Any],
    now: State,
    optimizer: OptimizerCallable,
    path: Path | str,
    resuming: bool,
) -> str | None:
    """Refuse what a resume cannot honour, and warn a fork. Gives why the optimizer is lost."""
    saved = own_state(checkpoint, path)
    _check_policy(saved, now, path)
    changes = list(_lost_settings(saved, now))
    unfit = _optimizer_change(saved, now) or " and ".join(
        unfit_changes(optimizer, optimizer_settings(checkpoint, Path(path)))
    )
    if unfit:
        changes.append((unfit, "the optimizer's state does not fit", "starts its optimizer anew"))
    for change, harm, effect in changes:
        if resuming:
            raise UserError(
                f"{change} since {path} was saved, so {harm}. Undo the change, as "
                f"`--config RUN/config.yaml` does for a setting, or {HOW_TO_FORK}."
            )
        rank_zero_only(log.warning)("%s, so this fork %s.", change, effect)
    return unfit or None


def layout(trainer: Trainer) -> dict[str, int] | None:
    """How the optimizer's state is sharded. None: it is whole, and any number of ranks loads it."""
    strategy = trainer.strategy
    if not isinstance(strategy, DeepSpeedStrategy):
        return None
    zero = (strategy.config or {}).get("zero_optimization", {})
    return {"zero_stage": int(zero.get("stage", 0)), "ranks": trainer.world_size}


def is_resume(trainer: Trainer) -> bool:
    """Whether the job goes on from a checkpoint of its own folder. From another's, it is a fork."""
    return trainer.ckpt_path is not None and lies_in(trainer.ckpt_path, trainer.default_root_dir)


def shapes(part: torch.nn.Module) -> dict[str, list[int]]:
    return {name: list(whole_shape(p)) for name, p in part.named_parameters()}


def _check_policy(saved: State, now: State, path: object) -> None:
    policy = saved["policy"]
    if saved["shapes"]["policy"] != now["shapes"]["policy"]:
        raise UserError(
            f"The weights in {path} do not fit model.policy. It was saved with name "
            f"{policy['name']}, drafter {policy.get('drafter') or 'null'} and lora "
            f"{policy['lora'] or 'null'}: use the run's own config.yaml."
        )


def _lost_settings(saved: State, now: State) -> Iterator[Change]:
    """The changes that a resume cannot honour, each with what it means for a fork."""
    place = "the run would lose its place in the data", "does not keep its place in the data"
    old, new = saved["data"] or now["data"], now["data"]
    if old["fingerprint"] != new["fingerprint"]:
        yield "The training data (data.train, data.stages or a file they name) has changed", *place
    if (size := old["prompts_per_step"]) != new["prompts_per_step"]:
        yield f"data.prompts_per_step has changed from {size} to {new['prompts_per_step']}", *place
    if saved["seed"] != now["seed"]:
        yield f"seed_everything has changed from {saved['seed']} to {now['seed']}", *place
    for name in ("name", "revision"):
        if (was := saved["policy"][name]) != now["policy"][name]:
            change = f"model.policy.{name} has changed from {was} to {now['policy'][name]}"
            yield change, "the checkpoint would replace its weights", "keeps the saved weights"


def _optimizer_change(saved: State, now: State) -> str | None:
    if saved["optimizer"] != now["optimizer"]:
        return f"model.optimizer has changed from {saved['optimizer']} to {now['optimizer']}"
    if saved["shapes"]["objective"] != now["shapes"]["objective"]:
        return "The trained weights of model.objective have changed"
    if saved["layout"] and not now["layout"]:
        return "trainer.strategy has changed from ZeRO"
    return None
