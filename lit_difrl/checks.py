"""Refuses settings that cannot work, before any weights are loaded."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lit_difrl.errors import require
from lit_difrl.policy import inspect_model
from lit_difrl.training.objective import Objective, Setting

if TYPE_CHECKING:
    from lit_difrl.module import DiffusionRL


def check_settings(module: DiffusionRL, stage: str) -> None:
    config, rollout = module.policy_config, module.rollout
    info = inspect_model(config.name, config.revision)
    block_size = config.block_size or info.block_size
    for name, decoding in module.evaluation.items():
        decoding.check(f"model.evaluation.{name}", block_size, info.context)
    if stage != "fit":
        return
    if not module.objective.offline:
        rollout.check("model.rollout", block_size, info.context)
    require(
        "model",
        (module.samples_per_prompt >= 1, "samples_per_prompt must be at least 1"),
        (
            rollout.block_size in (None, block_size),
            f"rollout.block_size ({rollout.block_size}) differs from the policy's ({block_size}), "
            "on which it is trained. Set model.policy.block_size instead",
        ),
    )
    module.lr_schedule.check(module.total_steps)
    causal = block_size == 1 and (info.shift if config.shift is None else config.shift)
    stream = module.data.stream
    module.objective.check(Setting(info, rollout, module.samples_per_prompt, stream, causal))
    for _, _, term in module.objective.parts():
        require(
            type(term).__name__,
            (
                not term.parameter_groups() or type(term).hidden_loss is not Objective.hidden_loss,
                "its own parameters cannot train, since the gradient of `loss` flows only through "
                "the logits. Freeze them, or keep them out of the objective",
            ),
        )
