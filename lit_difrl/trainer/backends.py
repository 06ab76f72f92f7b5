"""The update's backend for each of Lightning's strategies, with its gradient hooks."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer

from lit_difrl.errors import UserError
from lit_difrl.trainer.strategy import ZeRO
from lit_difrl.training.backend import Backend
from lit_difrl.training.ranks import Ranks

_WORKING = "ddp, or the overlay `--config deepspeed_zero2` or `--config deepspeed_zero3`"
_NEED_WHOLE_TENSORS = (torch.optim.Adafactor, torch.optim.Muon)
_SEE_GRADIENTS = ("on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")


class LightningBackend(Backend):
    """One process, under a Trainer."""

    def __init__(self, trainer: Trainer) -> None:
        dtype = torch.float32 if trainer.precision == "32-true" else torch.bfloat16
        super().__init__(trainer.strategy.root_device, dtype)
        self.trainer: Any = trainer
        self.strategy: Any = trainer.strategy
        precision: Any = self.strategy.precision_plugin
        # Lightning would put the whole step under autocast: the sampler, the losses and backward.
        precision.forward_context = nullcontext
        # A batch holds rows and no tensors, and Lightning's cast refuses frozen dataclasses.
        precision.convert_input = lambda batch: batch

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.strategy.optimizers[0].param_groups

    def hook(self, name: str, *arguments: Any) -> None:
        call._call_callback_hooks(self.trainer, name, *arguments)
        call._call_lightning_module_hook(self.trainer, name, *arguments)


class DDPBackend(LightningBackend):
    """Every rank holds everything, and gradients are reduced during the last backward."""

    can_discard = False

    def accumulate(self, compute_loss: Callable[[], Tensor], last: bool) -> None:
        loss = self._announced(compute_loss()) * self.strategy.world_size  # DDP takes the mean
        if last:
            self.strategy.pre_backward(loss)
        loss.backward()
        if last:
            # With a parameter unused, the ranks would otherwise step on their own gradients.
            self.strategy.model._check_reducer_finalized()


class ZeROBackend(LightningBackend):
    """DeepSpeed holds the gradients, the fp32 weights and the optimizer's state, in shards."""

    can_discard = False

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.compute_dtype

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
        ranks = self.strategy.world_size
        self.strategy.accumulate(lambda: self._announced(compute_loss()) * ranks, last)

    def step(self, max_norm: float | None) -> float:
        engine, module = self.strategy.engine, self.trainer.lightning_module
        listeners = [(module, LightningModule), *((c, Callback) for c in self.trainer.callbacks)]
        heard = any(is_overridden(name, *who) for name in _SEE_GRADIENTS for who in listeners)
        heard = self.strategy.reduce_boolean_decision(heard, all=False)  # maybe on one rank alone
        # Gathering them costs a whole model's memory on each rank, so only if a hook may look.
        with self.strategy.whole_gradients() if heard else nullcontext():
            self.hook("on_after_backward")
            self.hook("on_before_optimizer_step", self.optimizer)
            self.hook("on_before_zero_grad", self.optimizer)  # the engine's step clears them too
        engine.optimizer.clip_grad = max_norm or 0.0
        engine.step()
        return float(engine.get_global_grad_norm()) if engine.was_step_applied() else math.nan


def backend_class(trainer: Trainer) -> type[LightningBackend]:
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


def _class_for(strategy: Any) -> type[LightningBackend]:
    if isinstance(strategy, SingleDeviceStrategy):
        return LightningBackend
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


def choose_backend(trainer: Trainer, ranks: Ranks) -> Backend:
    if isinstance(trainer.strategy, ZeRO):
        trainer.strategy.ranks = ranks
    return backend_class(trainer)(trainer)
