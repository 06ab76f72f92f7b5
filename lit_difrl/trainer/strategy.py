"""Lightning's DeepSpeed strategy, for steps that hold a rollout and any number of updates."""

from __future__ import annotations

import glob
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NoReturn

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, Strategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.nn import functional

from lit_difrl.bounds import Bounds
from lit_difrl.errors import UserError, checked, require
from lit_difrl.runs import checkpoint_files, shards
from lit_difrl.trainer import saved_state
from lit_difrl.trainer.checkpoint_io import save_shards
from lit_difrl.training.ranks import Ranks

_log = logging.getLogger(__name__)


class ZeRO(DeepSpeedStrategy):
    """DeepSpeed ZeRO, on GPUs or on CPU ranks.

    Args:
        stage: What is sharded over the ranks: 1, the optimizer's state; 2, the gradients too;
            3, the weights too.
        offload_optimizer: Keep the optimizer's state in host memory, and step on the CPU.
        offload_parameters: Keep the shards of the weights in host memory. Needs stage 3.
        options: More keys for `zero_optimization` in DeepSpeed's config, such as bucket sizes.
        timeout_minutes: The longest wait in a collective of an update or a save. Waiting for
            another rank's rollout may take a week.
    """

    @checked("trainer.strategy")
    def __init__(
        self,
        stage: int = 2,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        options: dict[str, Any] | None = None,
        timeout_minutes: Annotated[float, Bounds(0, 1e8, above=True)] = 30.0,
    ) -> None:
        options = options or {}
        require(
            "trainer.strategy",
            (stage in (1, 2, 3), f"stage must be 1, 2 or 3, not {stage}"),
            (stage == 3 or not offload_parameters, "offload_parameters needs stage 3"),
            ("stage" not in options, "give stage beside options, not inside it"),
            (
                self.DEEPSPEED_ENV_VAR not in os.environ,
                f"unset {self.DEEPSPEED_ENV_VAR}, and give DeepSpeed's settings as options",
            ),
            (
                find_spec("deepspeed") is not None,
                "DeepSpeed is not installed: pip install 'lit-difrl[deepspeed]'",
            ),
        )
        super().__init__(
            stage=stage,
            offload_optimizer=offload_optimizer,
            offload_parameters=offload_parameters,
            pin_memory=True,
            logging_batch_size_per_gpu=1,
            timeout=timedelta(minutes=timeout_minutes),
        )
        self.stage, self.ranks = stage, Ranks()
        self.engine: Any = None
        self._linear = functional.linear
        self._shards_to_load: Path | None = None
        self.config: dict[str, Any]
        self.config["zero_optimization"].update(options)
        # torch's fused AdamW also runs on the CPU, and needs no compiler.
        self.config["zero_force_ds_cpu_optimizer"] = False
        if stage > 1:  # at stage 1, this would select an optimizer that never skips a bad update
            self.config["data_types"] = {"grad_accum_dtype": "fp32"}
        _check_options(self.config["zero_optimization"])

    @property
    def shards_weights(self) -> bool:
        return self.stage == 3 and self.engine is not None

    def setup_environment(self) -> None:
        from deepspeed.accelerator import get_accelerator

        found, wanted = get_accelerator().device_name(), self.root_device.type
        if found != wanted or wanted not in ("cpu", "cuda"):
            raise UserError(
                f"DeepSpeed chose the device {found}, and the trainer {wanted}. Use "
                "`--trainer.accelerator gpu`, or set DS_ACCELERATOR=cpu to run on CPU ranks."
            )
        if self.engine is not None and self.engine.module is not self.lightning_module:
            self.engine = None
        if self.engine is not None and self._fitting:
            raise UserError(
                "DeepSpeed has already trained this module. Build a new module and Trainer, and "
                "resume from a checkpoint."
            )
        super(DeepSpeedStrategy, self).setup_environment()  # Lightning's insists on CUDA

    def setup_distributed(self) -> None:
        import deepspeed

        if self.root_device.type == "cuda":
            super().setup_distributed()
        else:
            reset_seed()
            self.set_world_ranks()
            # Without this count, DeepSpeed would run `numactl` for each bucket of gradients.
            os.environ.setdefault("LOCAL_SIZE", str(self.num_processes))
            # Only DeepSpeed's inference engine uses this op, which takes a minute to compile.
            with _replaced(import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None):
                self._init_deepspeed_distributed()
        # The engine works in a copy of the world group, which it would make without our time-out.
        deepspeed.utils.groups._WORLD_GROUP = torch.distributed.new_group(timeout=self._timeout)

    def setup(self, trainer: Trainer) -> None:
        if self._fitting:
            super().setup(trainer)
            if self._shards_to_load:
                self._load_shards(self._shards_to_load)
        elif self.engine is None:
            # Sampling needs a whole model on each rank, so there is nothing to gain from shards.
            dtype = torch.float32 if trainer.precision == "32-true" else torch.bfloat16
            trainer.lightning_module.to(self.root_device, dtype)
        else:
            trainer.lightning_module.to(self.root_device)

    def _load_shards(self, folder: Path) -> None:
        # The engine would take the folder's path as part of a pattern.
        found = self.engine._get_all_ckpt_names(glob.escape(str(folder)), shards.TAG)
        with _replaced(self.engine, "_get_all_ckpt_names", lambda *_: found):
            self.engine.load_checkpoint(folder, shards.TAG)

    def _setup_model_and_optimizer(
        self, model: Any, optimizer: Any, lr_scheduler: Any = None
    ) -> Any:
        import deepspeed

        plain = functional.linear
        self.engine, optimizer, _, _ = deepspeed.initialize(
            config=self.config, model=model, optimizer=optimizer, dist_init_required=False
        )
        # ZeRO-3 replaces `linear` everywhere. Only training needs its version, which is slower.
        self._linear, functional.linear = functional.linear, plain
        return self.engine, optimizer

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Outside the engine, which is called once for each micro-batch instead."""
        return self._module.training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.predict_step(*args, **kwargs)

    def accumulate(self, compute_loss: Callable[[], Tensor], last: bool) -> None:
        """One forward and backward of the engine. It averages gradients over the ranks."""
        self.engine.set_gradient_accumulation_boundary(last)
        with (
            _replaced(self.lightning_module, "forward", compute_loss),
            _replaced(functional, "linear", self._linear),
        ):
            self.engine.backward(self.engine())

    def gather(self, parameters: list[Tensor]) -> AbstractContextManager[Any]:
        if not self.shards_weights:
            return nullcontext()
        from deepspeed import zero

        # Those that the engine holds or is prefetching cannot be gathered and released by hand.
        if any(p.ds_status != zero.ZeroParamStatus.NOT_AVAILABLE for p in parameters):  # type: ignore[attr-defined]
            self.engine.optimizer.empty_partition_cache()
        return zero.GatheredParameters(parameters)

    @contextmanager
    def whole_gradients(self) -> Iterator[None]:
        """Show each weight's whole gradient as its `grad`, and keep any change. A collective."""
        from deepspeed.utils import safe_get_full_grad, safe_set_full_grad

        weights = [p for p in self._module.parameters() if p.requires_grad]
        own, wholes = [p.grad for p in weights], list(map(safe_get_full_grad, weights))
        for weight, whole in zip(weights, wholes, strict=True):
            weight.grad = torch.empty_like(weight)
            weight.grad.data = whole  # torch would refuse one that is not of the shard's shape
        yield
        for weight, before, whole in zip(weights, own, wholes, strict=True):
            shown, weight.grad = weight.grad, before
            if shown is None:
                shown = torch.zeros_like(whole)
            if self.shards_weights:  # DeepSpeed cuts equal shards, and pads none
                shown = functional.pad(shown.flatten(), (0, -shown.numel() % self.world_size))
            safe_set_full_grad(weight, shown)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """Whole weights load before they are sharded, and `setup` loads shards itself."""
        return False

    def save_checkpoint(self, checkpoint: dict, filepath: Any, storage_options: Any = None) -> None:
        if self.engine is None:
            return Strategy.save_checkpoint(self, checkpoint, filepath, storage_options)
        save_shards(self.engine, checkpoint, Path(self.broadcast(filepath)), self.ranks)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict:
        """Shards that fit this job resume it exactly. Anything else brings its weights alone."""
        path, trainer = Path(checkpoint_path), self._module.trainer
        if self.engine is not None:
            raise UserError(f"DeepSpeed has trained this module. Load {path} into a new one.")
        if path.is_dir():
            checkpoint = shards.read_checkpoint(path, weights=False)
        else:
            checkpoint = Strategy.load_checkpoint(self, path, weights_only)
        if self._fitting:
            saved, now = (
                checkpoint_files.own_state(checkpoint, path)["layout"],
                saved_state.layout(trainer),
            )
            if saved == now and path.is_dir():
                self._shards_to_load = path
                return checkpoint
            change = f"{path} was saved {_describe(saved)}, and this job runs {_describe(now)}"
            if checkpoint_files.lies_in(path, trainer.default_root_dir):
                raise UserError(
                    f"{change}, so the optimizer's state does not fit. Resume as it was saved, or "
                    f"{saved_state.HOW_TO_FORK}, which starts the optimizer afresh."
                )
            if self.is_global_zero:
                _log.warning("%s, so the optimizer starts afresh.", change)
        return shards.read_checkpoint(path) if path.is_dir() else checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if not self._shards_to_load:
            self._module.load_state_dict(checkpoint["state_dict"], strict)

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _fitting(self) -> bool:
        return self._module.trainer.state.fn == TrainerFn.FITTING


def adopt_lightning_names() -> None:
    """Make `deepspeed_stage_3` and Lightning's other names for DeepSpeed mean `ZeRO`."""
    for name, entry in list(StrategyRegistry.items()):
        if entry["strategy"] is DeepSpeedStrategy:
            build = _refuse_nvme if name.endswith("nvme") else ZeRO
            StrategyRegistry.register(
                name, build, entry["description"], True, **entry["init_params"]
            )


def _refuse_nvme(**_: Any) -> NoReturn:
    raise UserError("Offloading to NVMe is not supported. Use deepspeed_stage_3_offload.")


def _check_options(options: dict[str, Any]) -> None:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    try:
        DeepSpeedZeroConfig(**options)
    except ValueError as error:
        raise UserError(f"trainer.strategy: DeepSpeed refuses these options: {error}") from error


def _describe(layout: dict[str, int] | None) -> str:
    if layout is None:
        return "without DeepSpeed"
    ranks = layout["ranks"]
    return f"under ZeRO-{layout['zero_stage']} on {ranks} rank{'s' * (ranks != 1)}"


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
