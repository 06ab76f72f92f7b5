"""What a checkpoint holds beside Lightning's weights, optimizer and callbacks."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.trainer.states import TrainerFn

from lit_difrl.errors import UserError
from lit_difrl.runs.checkpoint_files import (
    FORMAT_VERSION,
    KEY,
    SCHEDULED_BLOCK_SIZE,
    lies_in,
    own_state,
)

if TYPE_CHECKING:
    from lit_difrl.module import DiffusionRL

log = logging.getLogger(__name__)

HOW_TO_FORK = "fork the run by adding `--trainer.default_root_dir NEW_FOLDER --ckpt_path CKPT`"

Change = tuple[str, str, str]
"""What has changed, why a resume is refused, and what a fork does."""


def collect(module: DiffusionRL, seed: int) -> dict[str, Any]:
    """Plain values and tensors only, so that loading them runs no code."""
    trainer, frozen = module.trainer, module.objective.frozen_models()
    return {
        "format": FORMAT_VERSION,
        "layout": layout(trainer),
        "seed": seed,
        "policy": _policy_identity(module),
        "shapes": {part: _shapes(module, part) for part in ("policy", "objective")},
        "optimizer": optimizer_name(module),
        "data": _data_identity(module) if trainer.state.fn == TrainerFn.FITTING else None,
        "updater": module.updater.state_dict(),
        "frozen": {name: model.state_dict() for name, model in frozen.items()},
        "metrics": {name: float(value) for name, value in module.metrics.items()},
    }


def apply(module: DiffusionRL, checkpoint: dict[str, Any], seed: int) -> None:
    """Check that the run can go on from `checkpoint`, and restore it. All ranks must call this."""
    trainer, path = module.trainer, module.trainer.ckpt_path or "The checkpoint"
    state = own_state(checkpoint, path)
    if trainer.state.fn != TrainerFn.FITTING:
        _check_policy(module, state, path)
        _keep_fitting_weights(module, checkpoint)
        checkpoint.pop("callbacks", None)
        module.policy.block_size = checkpoint.get(SCHEDULED_BLOCK_SIZE, module.policy.block_size)
        return
    if change := check(module, state, seed, path, is_resume(trainer)):
        if "state_dict" not in checkpoint:
            raise UserError(
                f"{change}, so the shards of {path} do not fit. Undo the change, or start a new "
                "run from the model that `lit-difrl export` makes of them."
            )
        _keep_fitting_weights(module, checkpoint)
        checkpoint["optimizer_states"] = []
    module.updater.load_state_dict(state["updater"])
    module.metrics.update(state["metrics"])
    for name, model in module.objective.frozen_models().items():
        model.load_state_dict(state["frozen"].get(name), module.policy, module.backend.gather)


def check(
    module: DiffusionRL, state: dict[str, Any], seed: int, path: object, resuming: bool
) -> str | None:
    """Refuse what a resume cannot honour, and warn a fork. Gives why the optimizer is lost."""
    _check_policy(module, state, path)
    changes = list(_lost_settings(module, state, seed))
    if optimizer := _optimizer_change(module, state):
        changes.append(
            (optimizer, "the optimizer's state does not fit", "starts its optimizer anew")
        )
    for change, harm, effect in changes:
        if resuming:
            raise UserError(
                f"{change} since {path} was saved, so {harm}. Undo the change, or {HOW_TO_FORK}."
            )
        if module.trainer.is_global_zero:
            log.warning("%s, so this fork %s.", change, effect)
    return optimizer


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


def _policy_identity(module: DiffusionRL) -> dict[str, Any]:
    config = module.policy_config
    folder = Path(config.name).expanduser()
    return asdict(config) | {"name": str(folder.resolve()) if folder.is_dir() else config.name}


def _data_identity(module: DiffusionRL) -> dict[str, Any]:
    data = module.data
    return {"fingerprint": data.stream.fingerprint, "prompts_per_step": data.prompts_per_step}


def _shapes(module: DiffusionRL, part: str) -> dict[str, list[int]]:
    parameters = getattr(module, part).named_parameters()
    return {name: list(getattr(p, "ds_shape", p.shape)) for name, p in parameters}


def optimizer_name(module: DiffusionRL) -> str:
    return type(
        module.make_optimizer([{"params": [torch.nn.Parameter(torch.ones(1, 1))]}])
    ).__name__


def _check_policy(module: DiffusionRL, state: dict[str, Any], path: object) -> None:
    saved = state["policy"]
    if _shapes(module, "policy") != state["shapes"]["policy"]:
        raise UserError(
            f"The weights in {path} do not fit model.policy. It was saved with name "
            f"{saved['name']}, drafter {saved.get('drafter') or 'null'} and lora "
            f"{saved['lora'] or 'null'}: use the run's own config.yaml."
        )


def _lost_settings(module: DiffusionRL, state: dict[str, Any], seed: int) -> Iterator[Change]:
    """The changes that a resume cannot honour, each with what it means for a fork."""
    place = "the run would lose its place in the data", "does not keep its place in the data"
    saved, now = state["data"] or {}, _data_identity(module)
    if saved.get("fingerprint", now["fingerprint"]) != now["fingerprint"]:
        yield "The training data (data.train, data.stages or a file they name) has changed", *place
    if (size := saved.get("prompts_per_step")) not in (None, now["prompts_per_step"]):
        yield f"data.prompts_per_step has changed from {size} to {now['prompts_per_step']}", *place
    if state["seed"] != seed:
        yield f"seed_everything has changed from {state['seed']} to {seed}", *place
    policy = _policy_identity(module)
    for name in ("name", "revision"):
        if policy[name] != state["policy"][name]:
            change = (
                f"model.policy.{name} has changed from {state['policy'][name]} to {policy[name]}"
            )
            yield change, "the checkpoint would replace its weights", "keeps the saved weights"


def _optimizer_change(module: DiffusionRL, state: dict[str, Any]) -> str | None:
    if (name := optimizer_name(module)) != state["optimizer"]:
        return f"model.optimizer has changed from {state['optimizer']} to {name}"
    if _shapes(module, "objective") != state["shapes"]["objective"]:
        return "The trained weights of model.objective have changed"
    if state["layout"] and not layout(module.trainer):
        return "trainer.strategy has changed from ZeRO"
    return None


def _keep_fitting_weights(module: DiffusionRL, checkpoint: dict[str, Any]) -> None:
    """An objective's own weights, such as a value model, come along only if it has the same."""
    saved, own = checkpoint["state_dict"], module.objective.state_dict(prefix="objective.")
    if _shapes(module, "objective") != checkpoint[KEY]["shapes"]["objective"]:
        kept = {name: w for name, w in saved.items() if not name.startswith("objective.")}
        checkpoint["state_dict"] = kept | own
