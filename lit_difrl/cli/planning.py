"""The memory plan of a config, for `doctor` and for the start of `fit`."""

from __future__ import annotations

from typing import Any

import psutil
import torch
from lightning.pytorch.strategies import StrategyRegistry

from lit_difrl.cli.command import Command
from lit_difrl.cli.messages import plain_messages
from lit_difrl.doctor.verdict import Verdict, judge
from lit_difrl.doctor.workload import Placement, Workload
from lit_difrl.errors import UserError
from lit_difrl.trainer.strategy import ZeRO


class _Planning(Command):
    """Builds no Trainer, so that a login node can plan for GPUs that it does not have."""

    name, description, ckpt_path_help = "doctor", "Plan a run's memory.", "Not used."


def planned(argv: list[str], gpu_gb: float | None, host_gb: float | None) -> Verdict:
    with plain_messages():
        return verdict_on(_Planning(argv), gpu_gb, host_gb)


def verdict_on(
    command: Command, gpu_gb: float | None = None, host_gb: float | None = None
) -> Verdict:
    settings = command.config_init.trainer
    work = Workload(command.model, command.datamodule, settings.limit_val_batches != 0)
    host_bytes = host_gb * 2**30 if host_gb else psutil.virtual_memory().total
    return judge(work, _placement(settings, gpu_gb), host_bytes)


def _placement(settings: Any, gpu_gb: float | None) -> Placement:
    present = torch.cuda.device_count() if settings.accelerator != "cpu" else 0
    gpu_bytes = torch.cuda.get_device_properties(0).total_memory if present else 0
    if not (present or gpu_gb) and settings.accelerator in ("gpu", "cuda"):
        raise UserError("There is no GPU here to plan for. Give one's memory, as in --gpu_gb 80.")
    devices = settings.devices
    if isinstance(devices, str) and "," in devices:
        devices = devices.strip(",").split(",")
    local = (
        len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdigit() else 0
    )
    local = local or present or 1
    zero = settings.strategy
    if isinstance(zero, str) and zero.startswith("deepspeed") and zero in StrategyRegistry:
        zero = StrategyRegistry.get(zero)
    options = zero.config["zero_optimization"] if isinstance(zero, ZeRO) else {}
    return Placement(
        local * settings.num_nodes,
        local,
        gpu_gb * 2**30 if gpu_gb else gpu_bytes,
        "bf16" in str(settings.precision),
        stage=options.get("stage", 0),
        offload_optimizer="offload_optimizer" in options,
        offload_parameters="offload_param" in options,
    )
