"""Tries the user's optimizer on one weight, to learn its settings and which a resume can change."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Annotated, Any

import torch
from lightning.pytorch.cli import OptimizerCallable

from lit_difrl.bounds import Bounds, Positive, SignedWeight, Weight
from lit_difrl.errors import UserError, require_bounds

_NUMBER = Annotated[float, Bounds(-math.inf, math.inf)]  # for some optimizers, infinity is "none"
_NUMBERS = _NUMBER | tuple[_NUMBER, ...]
_OPTIMIZER_BOUNDS = {
    **dict.fromkeys(("lr", "weight_decay", "momentum"), Weight),
    "dampening": SignedWeight,
    "eps": Positive,  # or a weight with no gradient moves by 0 / 0
}


def trial_optimizer(make: OptimizerCallable) -> torch.optim.Optimizer:
    """Over one weight: it shows the optimizer's class and settings, or what is wrong with them."""
    weight = torch.nn.Parameter(torch.ones(2, 2))
    weight.grad = torch.ones(2, 2)
    groups: Any = [{"params": [weight]}]
    try:
        optimizer = make(groups)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"model.optimizer: {error}") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"model.optimizer must give an optimizer, not {optimizer!r:.60}")
    hints = {name: _OPTIMIZER_BOUNDS.get(name, _NUMBERS) for name in optimizer.defaults}
    require_bounds("model.optimizer", hints, dict(optimizer.defaults))
    return optimizer


def unfit_changes(make: OptimizerCallable, saved: dict[str, Any]) -> Iterator[str]:
    """The changes since `saved` that need state which was not kept, as amsgrad needs a maximum."""
    if not _steps_through(make, {}):  # such as one that needs a GPU: a trial tells nothing
        return
    for name, now in trial_optimizer(make).param_groups[0].items():
        if name == "params" or repr(was := saved.get(name, now)) == repr(now):
            continue
        before = {name: was}
        if _steps_through(make, before) and not _steps_through(make, before, {name: now}):
            yield f"model.optimizer.{name} has changed from {was} to {now}"


def _steps_through(make: OptimizerCallable, *changes: dict[str, Any]) -> bool:
    """Whether a new optimizer can make a step after each change of its settings."""
    optimizer = trial_optimizer(make)
    try:
        for change in changes:
            optimizer.param_groups[0].update(change)
            optimizer.step()
    except Exception:  # any class, failing in its own way
        return False
    return True
