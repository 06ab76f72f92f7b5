"""Moves numeric settings of the module as the run goes."""

from __future__ import annotations

import inspect
import logging
import re
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch import Callback, Trainer

from lit_difrl.bounds import NO_LIMIT
from lit_difrl.errors import UserError, checked, declared, did_you_mean, require, require_bounds
from lit_difrl.module import DiffusionRL
from lit_difrl.policy import inspect_model
from lit_difrl.runs.checkpoint_files import SCHEDULED_BLOCK_SIZE
from lit_difrl.schedules import Ramp
from lit_difrl.types import Batch

_GROUPS = ("objective", "rollout", "update", "engine", "evaluation", "samples_per_prompt")
log = logging.getLogger(__name__)

_SHORT_NAMES = {"length": "rollout.max_new_tokens", "threshold": "rollout.threshold"}


class Schedules(Callback):
    """Sets each scheduled setting before each step, and logs it as `schedule/NAME`.

    Args:
        length: The schedule of `model.rollout.max_new_tokens`, rounded to whole blocks.
        threshold: The schedule of `model.rollout.threshold`.
        settings: Schedules of other numbers under `model`, by dotted name, such as
            `update.sequences` or `objective.off_policy_share`.
        block_size: The schedule of `model.policy.block_size`. `best/` starts anew at each size.
    """

    @checked("schedules")
    def __init__(
        self,
        length: Ramp | None = None,
        threshold: Ramp | None = None,
        settings: dict[str, Ramp] | None = None,
        block_size: Ramp | None = None,
    ) -> None:
        ramps = {"length": length, "threshold": threshold, "block_size": block_size}
        ramps |= settings or {}
        self.ramps = {name: ramp for name, ramp in ramps.items() if ramp is not None}
        self._targets: dict[str, _Target] = {}
        self._values: dict[str, float] = {}

    def setup(self, trainer: Trainer, module: DiffusionRL, stage: str) -> None:
        if stage != "fit" or not self.ramps:
            return
        self._total_steps = module.total_steps
        for name, ramp in self.ramps.items():
            ramp.check(f"schedules: {name}", self._total_steps)
        if widening := self.ramps.get("block_size"):
            _check_block_sizes(module, widening)
            _set_block_size(module, widening.end)  # what lengths are rounded to
        for name in self.ramps:
            if name != "block_size":
                self._targets[name] = _find(module, _SHORT_NAMES.get(name, name))
        paths = [target.path for target in self._targets.values()]
        require(
            "schedules",
            *((paths.count(path) == 1, f"{path} has two schedules") for path in set(paths)),
            (
                "rollout.threshold" not in paths or module.rollout.unmasking == "dynamic",
                "a threshold has no effect unless model.rollout.unmasking is dynamic",
            ),
        )
        self._check_whole_range(module)
        trained = module.rollout.max_new_tokens  # where the ramps end
        scored = max(
            (decoding.max_new_tokens for decoding in module.evaluation.values()), default=0
        )
        if "rollout.max_new_tokens" in paths and 0 < scored < trained and trainer.is_global_zero:
            log.warning(
                f"The length schedule reaches {trained} tokens, but evaluation stops at {scored}. "
                "To score whole responses, set max_new_tokens in model.evaluation."
            )
        self._rest_at(module, 0)

    def on_train_start(self, trainer: Trainer, module: DiffusionRL) -> None:
        self._rest_at(module, trainer.global_step)

    def on_train_batch_start(
        self, trainer: Trainer, module: DiffusionRL, batch: Batch, _: int
    ) -> None:
        self._apply(module, batch.step)

    def on_train_batch_end(self, trainer: Trainer, module: DiffusionRL, *_: Any) -> None:
        if self._values:
            module.record({f"schedule/{name}": value for name, value in self._values.items()})

    def on_interruption(self, trainer: Trainer, module: DiffusionRL, cause: Exception) -> None:
        self._rest_at(module, trainer.global_step)  # the step that is saved, not the abandoned one

    def on_save_checkpoint(
        self, trainer: Trainer, module: DiffusionRL, checkpoint: dict[str, Any]
    ) -> None:
        if "block_size" in self._values:
            checkpoint[SCHEDULED_BLOCK_SIZE] = module.policy.block_size

    def _rest_at(self, module: DiffusionRL, step: int) -> None:
        """The settings once `step` is done. The starting model has the block size `start`."""
        self._apply(module, max(1, step))
        if widening := self.ramps.get("block_size"):
            _set_block_size(module, widening(step, self._total_steps))

    def _apply(self, module: DiffusionRL, step: int) -> None:
        for name, ramp in self.ramps.items():
            value, target = ramp(step, self._total_steps), self._targets.get(name)
            self._values[name] = target.set(value) if target else _set_block_size(module, value)

    def _check_whole_range(self, module: DiffusionRL) -> None:
        """Every curve is monotonic, so the settings are at their extremes where ramps turn."""
        turns = {0}
        for ramp in self.ramps.values():
            end = ramp.hold_steps + ramp.ramp_steps if ramp.ramp_steps else self._total_steps
            turns |= {ramp.hold_steps, end or 0}
        if widening := self.ramps.get("block_size"):  # it bounds others, which may outrun it
            turns |= _ends_of_sizes(widening, self._total_steps, max(turns))
        unscheduled = self._complaint(module)
        for step in sorted(turns):
            self._apply(module, step)
            if (complaint := self._complaint(module)) is None:
                continue
            if complaint != unscheduled:
                values = ", ".join(f"{name} {value:g}" for name, value in self._values.items())
                where = f"at step {step}" if step else "at the start"
                complaint += f" (schedules give {values} {where})"
            raise UserError(complaint)

    def _complaint(self, module: DiffusionRL) -> str | None:
        """What is wrong with the settings as they stand. The module gives any warnings, once."""
        muted = logging.root.manager.disable
        logging.disable(max(muted, logging.WARNING))
        try:
            for target in self._targets.values():
                target.check()
            module.check_settings("fit")
        except UserError as error:
            return str(error)
        finally:
            logging.disable(muted)
        return None


@dataclass(frozen=True)
class _Target:
    """A number that an object of the module holds."""

    path: str
    owner: Any
    field: str
    multiple: int | None
    """What a whole number is rounded to; None for a float."""

    def set(self, value: float) -> float:
        if self.multiple:
            value = _nearest(value / self.multiple) * self.multiple
            if self.path == _SHORT_NAMES["length"]:
                value = max(value, self.multiple)
        if isinstance(self.owner, dict):
            self.owner[self.field] = value
        else:
            setattr(self.owner, self.field, value)
        return value

    def check(self) -> None:
        """Its bounds, and the checks that a dataclass makes of its fields."""
        if check := getattr(self.owner, "__post_init__", None):
            check()
        owner, settings = type(self.owner), getattr(self.owner, "__dict__", {})
        require_bounds(self.path.rpartition(".")[0] or "model", declared(owner), settings)


def _check_block_sizes(module: DiffusionRL, ramp: Ramp) -> None:
    """`check_settings` compares each size with the other settings."""
    config = module.policy_config
    info = inspect_model(config.name, config.revision)
    require(
        "schedules: block_size",
        (min(ramp.start, ramp.end) >= 1, "start and end must be at least 1"),
        (
            max(ramp.start, ramp.end) <= info.context,
            f"a block must fit in the model's context of {info.context} tokens",
        ),
        (
            not (config.drafter or info.drafter),
            "a policy with a drafter stays autoregressive, so it has no blocks to widen. "
            "Remove the schedule or model.policy.drafter",
        ),
    )


def _set_block_size(module: DiffusionRL, value: float) -> int:
    """The policy's, wherever the module holds it."""
    size = _nearest(value)
    # Checks, loading and checkpoints read the config. A copy, since it is the caller's.
    module.policy_config = replace(module.policy_config, block_size=size)
    if hasattr(module, "policy"):
        module.policy.block_size = size
    for frozen in module.objective.frozen_models().values():
        # A block-diffusion model that is named samples on its own grid.
        if frozen.model and (frozen.name is None or frozen.model.autoregressive):
            frozen.model.block_size = size
    return size


def _ends_of_sizes(widening: Ramp, total_steps: int | None, last_turn: int) -> set[int]:
    """The first and last step at each block size. A run may be too long to look at every step."""

    def moved(step: int) -> int:
        return abs(_nearest(widening(step, total_steps)) - _nearest(widening.start))

    steps, first, ends = range(int(min(total_steps or last_turn, NO_LIMIT)) + 1), 0, set()
    while first < len(steps):
        following = bisect_right(steps, moved(first), first, key=moved)
        ends |= {first, following - 1}
        first = following
    return ends


def _nearest(value: float) -> int:
    return int(value + 0.5 * (1 if value > 0 else -1))


def _find(module: DiffusionRL, name: str) -> _Target:
    parts = [part for part in name.removeprefix("model.").split(".") if part != "init_args"]
    path, field = ".".join(parts), parts[-1] if parts else ""
    if not parts or parts[0] not in _GROUPS:
        raise UserError(
            f"schedules: {name!r} cannot be scheduled. Name a number under {', '.join(_GROUPS)}. "
            "The block size follows schedules.block_size, and the learning rate model.lr_schedule"
        )
    owner, value = None, module
    for part in parts:
        owner, members = value, _members(value)
        if part not in members:
            hint = did_you_mean(repr(part), map(repr, members), "See --help.")
            raise UserError(f"schedules: there is no {part!r} in the setting {name!r}. {hint}")
        value = members[part]
    kind = _number_type(owner, field, value)
    if kind is None:
        raise UserError(f"schedules: {name!r} is not a setting that holds one number")
    if field == "lr_scale":
        raise UserError(
            f"schedules: {name!r} is read once, when the optimizer is built. The learning rate "
            "follows model.lr_schedule"
        )
    multiple = 1 if kind == "int" else None
    if path == _SHORT_NAMES["length"]:
        config = module.policy_config
        multiple = config.block_size or inspect_model(config.name, config.revision).block_size
    return _Target(path, owner, field, multiple)


def _members(owner: Any) -> dict[str, Any]:
    if isinstance(owner, dict):
        return owner
    if hasattr(owner, "__getitem__") and hasattr(owner, "__len__"):
        return {str(index): item for index, item in enumerate(owner)}
    held = getattr(owner, "__dict__", {})
    return {k: v for k, v in (held | held.get("_modules", {})).items() if not k.startswith("_")}


def _number_type(owner: Any, field: str, value: Any) -> str | None:
    """By the annotation, because a float setting may hold 1 and an optional one None."""
    if isinstance(value, bool) or not isinstance(value, int | float | None):
        return None
    if isinstance(owner, dict):
        return None if value is None else "float"
    if not hasattr(owner, field):
        return None
    parameter = inspect.signature(type(owner).__init__).parameters.get(field)
    hint = declared(type(owner)).get(field) or (parameter and parameter.annotation)
    words = re.findall(r"\w+", str(hint))
    return next((k for k in (*words, type(value).__name__) if k in ("float", "int")), None)
