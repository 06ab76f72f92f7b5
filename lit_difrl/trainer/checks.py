"""Refuses settings that cannot work, before any weights are loaded."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lit_difrl.errors import require
from lit_difrl.policy import inspect_model
from lit_difrl.sampling import Decoding
from lit_difrl.training.objective import Objective, Setting

if TYPE_CHECKING:
    from lit_difrl.module import DiffusionRL


def check_settings(module: DiffusionRL, stage: str) -> None:
    config, rollout = module.policy_config, module.rollout
    info = inspect_model(config.name, config.revision)
    (block_size, shift), drafted = info.grid(config), bool(config.drafter or info.drafter)

    def check(name: str, decoding: Decoding) -> None:
        decoding.check(name, block_size, info.context)
        decoding.check_draft(name, (decoding.block_size or block_size) == 1 and shift, drafted)

    for name, decoding in module.evaluation.items():
        check(f"model.evaluation.{name}", decoding)
    if stage != "fit":
        return
    if not module.objective.offline:
        check("model.rollout", rollout)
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
    causal = block_size == 1 and shift
    stream = module.data.stream
    for _, _, term in module.objective.parts():
        require(
            type(term).__name__,
            (drafted or not term.drafts, "it trains a drafter, so set model.policy.drafter"),
            (
                term.drafts or not drafted,
                "it trains the model, which a drafter needs frozen. Use the objective Draft, or "
                f"start from {info.name} with model.policy.drafter null",
            ),
            (
                not term.parameter_groups() or type(term).hidden_loss is not Objective.hidden_loss,
                "its own parameters cannot train, since the gradient of `loss` flows only through "
                "the logits. Freeze them, or keep them out of the objective",
            ),
        )
    module.objective.check(Setting(info, rollout, module.samples_per_prompt, stream, causal))
