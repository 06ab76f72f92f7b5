"""The LightningModule: sample, grade, update."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import OptimizerCallable

from lit_difrl.data.datamodule import DataModule, EvalSet
from lit_difrl.evaluation import EvaluationOptions, evaluate
from lit_difrl.health import rollout_metrics
from lit_difrl.objectives import Distill, Draft, Objective
from lit_difrl.policy import Policy, PolicyConfig, load_policy
from lit_difrl.policy.memory import advising_on_memory
from lit_difrl.sampling import Decoding, Engine, EngineConfig
from lit_difrl.schedules import Constant, LRSchedule
from lit_difrl.trainer import loop
from lit_difrl.trainer.checks import check_settings
from lit_difrl.trainer.loop import call_hook
from lit_difrl.trainer.watchdog import watch_ranks
from lit_difrl.training import rollout as rollouts
from lit_difrl.training.backend import Backend, choose_backend
from lit_difrl.training.frozen import Frozen
from lit_difrl.training.ranks import Ranks
from lit_difrl.training.step import Step
from lit_difrl.training.update import UpdateConfig, Updater
from lit_difrl.types import Batch


class DiffusionRL(LightningModule):
    """Post-trains a block-diffusion model. A step is one rollout and the updates made on it.

    Args:
        policy: The model to start from.
        objective: What to optimise. null: `Distill`, from the starting model; or `Draft`, if
            `policy.drafter` is set.
        samples_per_prompt: Responses to each training prompt.
        rollout: How training responses are sampled.
        evaluation: Named decodings, each used on every evaluation set. null: one named `greedy`,
            which is `rollout` at temperature 0 with static unmasking.
        update: How a rollout is cut into optimizer updates and micro-batches.
        engine: The sampler's resources.
        optimizer: Any torch optimizer, by `class_path`.
        lr_schedule: Scales the optimizer's learning rate at each step. null: constant.
    """

    policy: Policy
    backend: Backend

    def __init__(
        self,
        policy: PolicyConfig,
        objective: Objective | None = None,
        samples_per_prompt: int = 1,
        rollout: Decoding = Decoding(),  # noqa: B008 (copied below)
        evaluation: dict[str, Decoding] | None = None,
        update: UpdateConfig = UpdateConfig(),  # noqa: B008
        engine: EngineConfig = EngineConfig(),  # noqa: B008
        optimizer: OptimizerCallable = lambda p: torch.optim.AdamW(p, lr=1e-5, weight_decay=0.0),
        lr_schedule: LRSchedule | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        if evaluation is None:
            evaluation = {"greedy": replace(rollout, temperature=0.0, unmasking="static")}
        self.policy_config = policy
        self.objective = objective or (Draft() if policy.drafter else Distill())
        self.samples_per_prompt = samples_per_prompt
        # Copies, because schedules change them.
        self.rollout, self.evaluation = deepcopy(rollout), deepcopy(evaluation)
        self.update, self.engine = deepcopy(update), deepcopy(engine)
        self.make_optimizer = optimizer
        self.lr_schedule = lr_schedule or Constant()

        self.ranks = Ranks()
        self.updater = Updater(self.update)
        self.evaluation_options = EvaluationOptions()
        self.metrics: dict[str, float] = {}
        """The latest value of every metric."""
        self.work: Counter[str] = Counter()
        """Tokens that this process has `sampled`, run `forward` without gradients, or `trained`."""
        self.current_phase: str | None = None
        self.watchers: list[Callable[[], None]] = []
        """Called before each denoising round. One may raise `Interrupted`."""

    def training_step(self, batch: Batch, batch_index: int) -> None:
        step, decoding = self.begin_step(batch.step), copy(self.rollout)
        with self.phase("rollout", step):
            samples = rollouts.roll_out(self, batch, step)
        call_hook(self.trainer, "on_rollout_end", samples)

        with self.phase("grade", step):
            rollouts.grade(self.data, samples, training=True, poll=self.poll)
            samples = self.ranks.concatenate(samples)
        call_hook(self.trainer, "on_grading_end", samples)

        with self.phase("update", step):
            lr = self.backend.set_lr(self.lr_schedule(step.number, self.total_steps))
            for update in self.updater.train(self.objective, samples, step):
                call_hook(self.trainer, "on_update_end", update)

        loop.finish_step(self.trainer)
        self.record(step.means() | rollout_metrics(samples, decoding) | {"train/lr": lr})
        self.record({"train/epoch": batch.epoch})
        if batch.ends_epoch:
            call_hook(self.trainer, "on_data_epoch_end", batch)

    def validation_step(self, sets: list[EvalSet], batch_index: int) -> None:
        with self.phase("evaluate"):
            result = evaluate(self, sets)
        call_hook(self.trainer, "on_evaluation_end", result)

    def setup(self, stage: str) -> None:
        # Not in `configure_model`, where ZeRO-3 would shard the frozen models too.
        loop.prepare(self.trainer, stage)
        self.ranks = Ranks.connect()
        self.backend = choose_backend(self)
        watch_ranks(self.trainer)
        check_settings(self, stage)
        if not hasattr(self, "policy"):
            self.policy = load_policy(self.policy_config)
        if stage == "fit" or self.objective.offline:
            self.objective.load(self.policy, self.policy_config, self.backend.compute_dtype)
        self.train()

    def configure_optimizers(self) -> Any:
        trainable = [p for p in self.policy.parameters() if p.requires_grad]
        groups = [{"params": trainable}, *self.objective.parameter_groups()]
        return self.backend.build_optimizer(self.make_optimizer, groups)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        loop.save(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        loop.restore(self, checkpoint)

    def on_train_start(self) -> None:
        loop.start(self.trainer)

    def on_train_batch_end(self, *_: Any) -> None:
        loop.agree_to_stop(self.trainer)

    def on_validation_end(self) -> None:
        loop.agree_to_stop(self.trainer)

    @property
    def data(self) -> DataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def total_steps(self) -> int | None:
        """The run's length, which schedules ramp over; None if it is open-ended."""
        return loop.total_steps(self.trainer)

    def begin_step(self, number: int) -> Step:
        """What an objective may use during the step."""
        temperature = self.rollout.temperature or 1.0
        parts = (self.policy, self.backend, self.ranks, self.work)
        return Step(number, loop.seed(), temperature, self.update.micro_batch_tokens, *parts)

    def record(self, metrics: Mapping[str, float]) -> None:
        """Log metrics against the current step, for every logger and for monitoring callbacks."""
        self.metrics.update(metrics)
        loop.log(self.trainer, metrics)

    @contextmanager
    def phase(self, name: str, step: Step | None = None) -> Iterator[None]:
        """Name a stretch of work for the progress display and the profiler, and time it."""
        self.current_phase, started = name, time.perf_counter()
        try:
            profiler = self.trainer.profiler  # type: ignore[attr-defined]
            with profiler.profile(f"[DiffusionRL]{name}"), advising_on_memory(name):
                yield
        finally:
            self.current_phase = None
        if step is not None:
            step.log(f"time/{name}", time.perf_counter() - started)

    @contextmanager
    def open_engine(self, frozen: Frozen | None = None) -> Iterator[Engine]:
        """An engine on the current weights, or on a frozen model. All ranks must enter it."""
        with rollouts.whole_model(self.policy, self.backend, frozen) as model:
            engine = Engine(model, self.engine, self.poll)
            yield engine
            engine.close()
            self.work["forward"] += engine.forward_tokens

    def poll(self) -> None:
        for watcher in self.watchers:
            watcher()
