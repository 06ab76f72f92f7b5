"""Precision, gradients and the optimizer step, behind one interface for every strategy."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from torch import Tensor
from torch.optim import Optimizer

from lit_difrl.errors import UserError
from lit_difrl.trainer.strategy import ZeRO

_WORKING = "ddp, or the overlay `--config deepspeed_zero2` or `--config deepspeed_zero3`"
_NEED_WHOLE_TENSORS = (torch.optim.Adafactor, torch.optim.Muon)


class Backend:
    """One process. Subclasses spread the same steps over ranks."""

    optimizer: Optimizer

    def __init__(self, trainer: Trainer) -> None:
        self.strategy: Any = trainer.strategy
        self.device: torch.device = self.strategy.root_device
        self.compute_dtype = torch.float32 if trainer.precision == "32-true" else torch.bfloat16
        precision: Any = self.strategy.precision_plugin
        # Lightning would put the whole step under autocast: the sampler, the losses and backward.
        precision.forward_context = nullcontext
        # A batch holds rows and no tensors, and Lightning's cast refuses frozen dataclasses.
        precision.convert_input = lambda batch: batch

    @property
    def sharded(self) -> bool:
        """Whether each forward of the policy is a collective call, as under ZeRO-3."""
        return False

    def gather(self, parameters: list[Tensor]) -> AbstractContextManager[Any]:
        """Make `parameters` whole, for reading. All ranks must enter it."""
        return nullcontext()

    def autocast(self) -> AbstractContextManager[Any]:
        """Goes around a forward of the policy. Its cache would outlive an update, so it is off."""
        mixed = self.compute_dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, mixed, cache_enabled=False)

    def build_optimizer(self, make: Callable[[Any], Optimizer], groups: list[dict]) -> Optimizer:
        """The user's optimizer over `groups`, each of which may carry an `lr_scale`."""
        optimizer = make([{k: v for k, v in g.items() if k != "lr_scale"} for g in groups])
        adam = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
        self.settings = []
        for group, given in zip(optimizer.param_groups, groups, strict=True):
            group["lr"] *= given.get("lr_scale", 1.0)
            if adam and group["fused"] is None and group["foreach"] is None:
                group["fused"] = True
            self.settings.append({name: group[name] for name in optimizer.defaults})
        optimizer.register_load_state_dict_post_hook(self._restore_settings)
        self.optimizer = optimizer
        return optimizer

    def set_lr(self, factor: float) -> float:
        """Scale every group's configured rate. Returns the policy's."""
        groups = self.strategy.optimizers[0].param_groups
        for group, settings in zip(groups, self.settings, strict=True):
            group["lr"] = settings["lr"] * factor
        return groups[0]["lr"]

    def accumulate(self, compute_loss: Callable[[], Tensor], last: bool) -> None:
        """One micro-batch's forward and backward. Gradients are summed over these and over ranks.

        All ranks must make the same number of calls, with `last` set on the one before `step`.
        """
        compute_loss().backward()

    def step(self, max_norm: float | None) -> float:
        """Clip, update and clear. Returns the norm before clipping; nothing moves unless finite."""
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = float(torch.nn.utils.get_total_norm(gradients))
        if math.isfinite(norm):
            if max_norm is not None and norm > max_norm:
                torch._foreach_mul_(gradients, max_norm / norm)
            self.optimizer.step()
        self.discard()
        return norm

    def discard(self) -> None:
        """Forget the gradients so far. Only one process alone can do so within an update."""
        self.optimizer.zero_grad(set_to_none=True)

    def _restore_settings(self, optimizer: Optimizer) -> None:
        """A checkpoint brings the optimizer's state, and the config its settings."""
        for group, settings in zip(optimizer.param_groups, self.settings, strict=True):
            group.update(settings)


class DDPBackend(Backend):
    """Every rank holds everything, and gradients are reduced during the last backward."""

    def accumulate(self, compute_loss: Callable[[], Tensor], last: bool) -> None:
        loss = compute_loss() * self.strategy.world_size  # DDP takes the mean
        if last:
            self.strategy.pre_backward(loss)
        loss.backward()
        if last:
            # With a parameter unused, the ranks would otherwise step on their own gradients.
            self.strategy.model._check_reducer_finalized()


class ZeROBackend(Backend):
    """DeepSpeed holds the gradients, the fp32 weights and the optimizer's state, in shards."""

    @property
    def sharded(self) -> bool:
        return self.strategy.shards_weights

    def gather(self, parameters: list[Tensor]) -> AbstractContextManager[Any]:
        return self.strategy.gather(parameters)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()  # the weights themselves are in the compute dtype

    def build_optimizer(self, make: Callable[[Any], Optimizer], groups: list[dict]) -> Optimizer:
        optimizer = super().build_optimizer(make, groups)
        if isinstance(optimizer, _NEED_WHOLE_TENSORS):
            raise UserError(
                f"{type(optimizer).__name__} needs whole matrices, and ZeRO gives it flat shards. "
                "Use AdamW as model.optimizer, or `--trainer.strategy ddp`."
            )
        return optimizer

    def accumulate(self, compute_loss: Callable[[], Tensor], last: bool) -> None:
        self.strategy.accumulate(lambda: compute_loss() * self.strategy.world_size, last)

    def step(self, max_norm: float | None) -> float:
        engine = self.strategy.engine
        engine.optimizer.clip_grad = max_norm or 0.0
        engine.step()
        return float(engine.get_global_grad_norm()) if engine.was_step_applied() else math.nan


def choose_backend(module: LightningModule) -> Backend:
    return backend_class(module.trainer)(module.trainer)


def backend_class(trainer: Trainer) -> type[Backend]:
    """Refuses a strategy or precision that cannot work."""
    kind = _class_for(trainer.strategy)
    if trainer.precision == "bf16-true" and kind is not ZeROBackend:
        raise UserError(
            "trainer.precision bf16-true keeps no fp32 weights without DeepSpeed, so small updates "
            "would be rounded away. Use bf16-mixed."
        )
    if trainer.precision not in ("32-true", "bf16-mixed", "bf16-true"):
        raise UserError(
            f"trainer.precision {trainer.precision} is not supported. Use bf16-mixed, or 32-true "
            "on a device without bf16."
        )
    return kind


def _class_for(strategy: Any) -> type[Backend]:
    if isinstance(strategy, SingleDeviceStrategy):
        return Backend
    if isinstance(strategy, ZeRO):
        return ZeROBackend
    if isinstance(strategy, DeepSpeedStrategy):
        raise UserError(
            "Lightning's DeepSpeedStrategy cannot make several updates in a step. Use its subclass "
            "lit_difrl.training.strategy.ZeRO, as `--config deepspeed_zero3` does."
        )
    if not isinstance(strategy, DDPStrategy):
        raise UserError(f"{type(strategy).__name__} is not supported. Use {_WORKING}.")
    if strategy._start_method != "popen":
        raise UserError(
            "The strategies ddp_spawn, ddp_fork and ddp_notebook are not supported. "
            f"From a script or the command line, use {_WORKING}; in a notebook, one device."
        )
    if strategy._ddp_kwargs.get("static_graph"):
        raise UserError("Micro-batches vary from step to step: leave DDP's static_graph off.")
    return DDPBackend
