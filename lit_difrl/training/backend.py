"""Precision, gradients and the optimizer step, behind one interface for every strategy."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lit_difrl.errors import UserError

COMPUTE_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16}


class Backend:
    """One process. Subclasses spread the same steps over ranks."""

    sharded = False
    """Whether each forward is a collective call, as under ZeRO-3."""
    optimizer: Optimizer

    def __init__(self, module: LightningModule, compute_dtype: torch.dtype) -> None:
        self.strategy: Any = module.trainer.strategy
        self.device: torch.device = self.strategy.root_device
        self.compute_dtype = compute_dtype

    def gather(self, parameters: list[Tensor]) -> AbstractContextManager[Any]:
        """Make `parameters` whole, for reading. All ranks must enter it."""
        return nullcontext()

    def autocast(self) -> AbstractContextManager[Any]:
        """Goes around a forward of the policy. Its cache would outlive an update, so it is off."""
        mixed = self.compute_dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, mixed, cache_enabled=False)

    def build_optimizer(self, make: Callable[[Any], Optimizer], groups: list[dict]) -> Optimizer:
        """The user's optimizer over `groups`, each of which may carry an `lr_scale`."""
        scales = [group.get("lr_scale", 1.0) for group in groups]
        self.optimizer = make([{k: v for k, v in g.items() if k != "lr_scale"} for g in groups])
        built = self.optimizer.param_groups
        # Kept apart from the optimizer's state, so that a checkpoint never overrides the config.
        self.base_lrs = [group["lr"] * scale for group, scale in zip(built, scales, strict=True)]
        _prefer_fused(self.optimizer)
        return self.optimizer

    def set_lr(self, factor: float) -> float:
        """Scale every group's configured rate. Returns the policy's."""
        for group, base in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = base * factor
        return self.base_lrs[0] * factor

    def forward(self, last: bool) -> AbstractContextManager[Any]:
        """Goes around one micro-batch's forward and backward."""
        return nullcontext()

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add the gradient of `loss`. Gradients are summed over micro-batches and ranks."""
        loss.backward()

    def step(self, max_norm: float | None) -> float:
        """Clip, update and clear. Returns the norm before clipping; if not finite, nothing moves."""
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = float(torch.nn.utils.get_total_norm(gradients, foreach=True))
        if math.isfinite(norm):
            if max_norm is not None and norm > max_norm:
                torch._foreach_mul_(gradients, max_norm / norm)
            self.optimizer.step()
        self.discard()
        return norm

    def discard(self) -> None:
        """Forget the gradients so far."""
        self.optimizer.zero_grad(set_to_none=True)


def _prefer_fused(optimizer: Optimizer) -> None:
    if "fused" in inspect.signature(type(optimizer)).parameters:
        for group in optimizer.param_groups:
            if group.get("fused", False) is None and group.get("foreach") is None:
                group["fused"] = True


def choose_backend(module: LightningModule) -> Backend:
    """The backend for the trainer's strategy and precision."""
    precision = module.trainer.precision
    if precision not in COMPUTE_DTYPES:
        raise UserError(f"trainer.precision {precision} is not supported. Use bf16-mixed or 32.")
    return Backend(module, COMPUTE_DTYPES[precision])
