"""The policy that a checkpoint holds, with no Trainer."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from lit_difrl.errors import UserError
from lit_difrl.policy import Drafter, Lora, Policy, PolicyConfig, load_policy
from lit_difrl.policy.loading import as_itself, require_same_shapes
from lit_difrl.runs import checkpoint_files, files
from lit_difrl.runs.folder import find_checkpoint

log = logging.getLogger(__name__)


def load_trained(source: str, starting_model: str | None = None) -> tuple[Policy, Path]:
    """The policy of a checkpoint, a run or a model folder, and the path that it came from."""
    if ((folder := Path(source).expanduser()) / "config.json").is_file():
        if starting_model:
            log.warning("--model is ignored: a model folder's config.json names all that it needs.")
        return load_policy(as_itself(PolicyConfig(str(folder)))), folder
    path = find_checkpoint(source, Path() if source == "last" else None)
    checkpoint = checkpoint_files.read(path, lazily=True)
    config = replace(saved_config(checkpoint, path), gradient_checkpointing=False)
    if starting_model:
        config = replace(config, name=starting_model, revision=None)
    try:
        policy = load_policy(config)
    except UserError as error:
        raise UserError(
            f"{error} The run's starting model gives the architecture and the tokenizer. If it "
            "has moved, give it as --model."
        ) from error
    return restore_policy(policy, checkpoint, path), path


def measured_scores(folder: Path) -> list[dict[str, Any]]:
    """Those of a run's `best/` or `final/`. Any other model has none."""
    return (files.BEST_JSON.read(folder) or files.FINAL_JSON.read(folder)).get("scores", [])


def saved_config(checkpoint: dict[str, Any], path: Path) -> PolicyConfig:
    settings = dict(checkpoint_files.own_state(checkpoint, path)["policy"])
    settings["lora"] = settings["lora"] and Lora(**settings["lora"])
    settings["drafter"] = settings.get("drafter") and Drafter(**settings["drafter"])
    return PolicyConfig(**settings)


def restore_policy(policy: Policy, checkpoint: dict[str, Any], path: Path) -> Policy:
    saved = {
        name.removeprefix("policy."): weight
        for name, weight in checkpoint["state_dict"].items()
        if name.startswith("policy.")
    }
    require_same_shapes(str(path), policy.state_dict(), saved)
    policy.load_state_dict(saved)
    return policy
