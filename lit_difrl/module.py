"""The LightningModule: sample, grade, update."""

from __future__ import annotations

import inspect
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import OptimizerCallable

from lit_difrl import draws
from lit_difrl.bounds import Count
from lit_difrl.data.datamodule import DataModule, EvalSet
from lit_difrl.errors import require, require_types
from lit_difrl.evaluation import EvaluationOptions, EvaluationResult, Evaluator
from lit_difrl.evaluation.summary import check_monitor
from lit_difrl.health import IdleSteps, rollout_metrics
from lit_difrl.objectives import Distill, Draft, Objective
from lit_difrl.policy import Policy, PolicyConfig, load_policy
from lit_difrl.policy.config import FROM_MODEL
from lit_difrl.policy.memory import advising_on_memory
from lit_difrl.runs import checkpoint_files
from lit_difrl.runs.folder import find_checkpoint
from lit_difrl.runs.trained import restore_policy, saved_config
from lit_difrl.sampling import Decoding, Engine, EngineConfig
from lit_difrl.sampling.generation import Generator, Prompt
from lit_difrl.sampling.unmasking import TINY
from lit_difrl.schedules import Constant, LRSchedule
from lit_difrl.trainer import hyperparameters, loop, saved_state
from lit_difrl.trainer.backends import choose_backend
from lit_difrl.trainer.network import choose_interface
from lit_difrl.trainer.optimizer_changes import trial_optimizer
from lit_difrl.trainer.watchdog import watch_ranks
from lit_difrl.training.backend import Backend
from lit_difrl.training.checks import check_decodings, check_routers, check_training
from lit_difrl.training.engines import Engines, whole_model
from lit_difrl.training.ranks import Ranks
from lit_difrl.training.rollout import Sampler
from lit_difrl.training.step import Step
from lit_difrl.training.update import UpdateConfig, Updater
from lit_difrl.types import Batch, Row, Trajectory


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
        samples_per_prompt: Count = 1,
        rollout: Decoding = Decoding(),  # noqa: B008 (copied below)
        evaluation: dict[str, Decoding] | None = None,
        update: UpdateConfig = UpdateConfig(),  # noqa: B008
        engine: EngineConfig = EngineConfig(),  # noqa: B008
        optimizer: OptimizerCallable = lambda p: torch.optim.AdamW(p, lr=1e-5, weight_decay=0.0),
        lr_schedule: LRSchedule | None = None,
    ) -> None:
        require("DiffusionRL", (not isinstance(policy, torch.nn.Module), FROM_MODEL))
        require_types("DiffusionRL", DiffusionRL, locals(), evaluation=dict[Any, Decoding] | None)
        super().__init__()
        self.automatic_optimization = False
        if evaluation is None:
            evaluation = {"greedy": replace(rollout, temperature=0.0, unmasking="static")}
        self.policy_config = policy
        self.objective = objective or (Draft() if policy.drafter else Distill())
        self.samples_per_prompt = int(samples_per_prompt)
        # Copies, because schedules change them.
        self.rollout, self.evaluation = deepcopy(rollout), deepcopy(evaluation)
        self.update, self.engine = deepcopy(update), deepcopy(engine)
        self.make_optimizer = optimizer
        self.lr_schedule = lr_schedule or Constant()
        arguments = {
            "policy": policy,
            "objective": self.objective,
            "samples_per_prompt": samples_per_prompt,
            "rollout": rollout,
            "evaluation": evaluation,
            "update": update,
            "engine": engine,
            "optimizer": trial_optimizer(optimizer),
            "lr_schedule": self.lr_schedule,
        }
        self.save_hyperparameters(hyperparameters.describe(arguments))

        self.seed, self.ranks = 0, Ranks()
        self.updater, self.idle_steps = Updater(self.update), IdleSteps()
        self.metrics: dict[str, float] = {}
        """The latest value of every metric. Those of a step last until the next step ends."""
        self._recorded: set[str] = set()
        """The metrics recorded since the last step ended."""
        self.work: Counter[str] = Counter()
        """Tokens that this process has `sampled`, run `forward` without gradients, or `trained`."""
        self.fallbacks: dict[str, str] = {}
        """Why each fast path was given up, on any rank."""
        self._engines = Engines()
        self.current_phase: str | None = None
        self.trained_from: PolicyConfig | None = None
        """Where `policy` is a trained folder, the model that a default reference is."""
        self._objective_weights: dict[str, Any] | None = None
        """From `load_from_checkpoint`, until `setup` has built the objective's models."""

    def training_step(self, batch: Batch, batch_index: int) -> None:
        sampler, decoding = self._sampler(batch.step), copy(self.rollout)
        step = sampler.step
        with self.phase("rollout", step):
            samples = sampler.roll_out(batch, self.objective, decoding, self.samples_per_prompt)
        self._hook("on_rollout_end", samples)

        with self.phase("grade", step):
            sampler.grade(samples, training=True)
            samples = self.ranks.concatenate(samples)
        self._hook("on_grading_end", samples)

        with self.phase("update", step):
            lr = self.backend.set_lr(self.lr_schedule(step.number, self.total_steps))
            for update in self.updater.train(self.objective, samples, step):
                self._hook("on_update_end", update)

        loop.finish_step(self.trainer, self.ranks)
        for name in self.metrics.keys() - self._recorded:
            if name.startswith(("train/", "rollout/")):
                del self.metrics[name]
        self.record(step.means() | rollout_metrics(samples, decoding) | {"train/lr": lr})
        self.fallbacks = dict(self.ranks.concatenate([*self.backend.fast_paths.failures.items()]))
        self.record({"train/epoch": batch.epoch, "train/fallbacks": len(self.fallbacks)})
        self._recorded.clear()
        self.idle_steps.add(samples, self.metrics, self.update.max_idle_steps)
        if batch.ends_epoch:
            self._hook("on_data_epoch_end", batch)

    def validation_step(self, sets: list[EvalSet], batch_index: int) -> None:
        started, result = time.perf_counter(), self._evaluate(sets)
        if self.trainer.state.fn == "fit":
            self.record(result.metrics | {"time/evaluate": time.perf_counter() - started})
        else:
            self._return(result.metrics)
        self._hook("on_evaluation_end", result)

    def test_step(self, sets: list[EvalSet], batch_index: int) -> None:
        result = self._evaluate(sets)
        metrics = {name.replace("eval/", "test/", 1): x for name, x in result.metrics.items()}
        self._return(metrics)
        self._hook("on_evaluation_end", replace(result, metrics=metrics, monitored=None))

    def predict_step(self, prompts: Sequence[Prompt | Row], batch_index: int) -> list[Trajectory]:
        decoding = next(iter(self.evaluation.values()), self.rollout)
        seed = draws.key(self.seed, "predict", self.global_rank, batch_index)
        return self.generate(prompts, seed=seed, **vars(decoding))

    def generate(self, prompts: str | Sequence[Prompt | Row], **fields: Any) -> list[Trajectory]:
        """As `generate` on the result of `lit_difrl.load`. Under ZeRO-3, all ranks must call it."""
        self._load_policy()
        backend = getattr(self, "backend", None) or Backend(self.policy.device, self.policy.dtype)
        with whole_model(self.policy, backend) as model:
            return Generator(Engine(model, self.engine)).generate(prompts, **fields)

    def configure_callbacks(self) -> Any:
        loop.check_numbers(self.trainer)
        choose_interface(self.trainer)  # no other hook precedes Lightning's first process group
        return []

    def setup(self, stage: str) -> None:
        # Not in `configure_model`, where ZeRO-3 would shard the frozen models too.
        needed = stage == "predict" or isinstance(self.data, DataModule)
        require(f"trainer.{stage}", (needed, "give it a lit_difrl.DataModule, as datamodule=..."))
        self.seed, self.ranks = loop.global_seed(), Ranks.connect()
        loop.prepare(self.trainer, stage, self.ranks, self.idle_steps.require_update)
        self.backend, self._engines = choose_backend(self.trainer, self.ranks), Engines()
        self.backend.fast_paths.strict = self.engine.fallback == "error"
        watch_ranks(self.trainer)
        self.check_settings(stage)
        self._load_policy(self.backend.weight_dtype)
        if stage == "fit":
            self.data.stream.seed = self.seed
            if not self.trainer.global_step:  # the module may have been through another run
                self.idle_steps.causes = []
        if stage == "fit" or (self.objective.offline and stage != "predict"):
            self._load_objective()
        self.train()

    def teardown(self, stage: str) -> None:
        self._engines = Engines()

    def check_settings(self, stage: str) -> None:
        """Refuse settings that cannot work. It loads no weights."""
        config, objective, decodings = self.policy_config, self.objective, self.evaluation
        check_decodings(config, {f"model.evaluation.{name}": x for name, x in decodings.items()})
        if stage != "fit":
            return
        self.lr_schedule.check(self.total_steps)
        check_training(config, objective, self.rollout, self.samples_per_prompt, self.data.stream)
        if self.update.router_loss:
            check_routers(config)
        for owner, name in loop.monitors(self.trainer).items():
            if name.startswith("eval/"):
                check_monitor(name, self.data.eval_sets, decodings, objective.offline, owner)

    def configure_optimizers(self) -> Any:
        trainable = [p for p in self.policy.parameters() if p.requires_grad]
        groups = [{"params": trainable}, *self.objective.parameter_groups()]
        return self.backend.build_optimizer(self.make_optimizer, groups)

    def identity(self) -> saved_state.State:
        """What a checkpoint must share with this job, for the job to go on from it."""
        parts: dict[str, torch.nn.Module] = {"policy": self.policy, "objective": self.objective}
        config, optimizer = self.policy_config, self.make_optimizer
        return saved_state.identify(self.trainer, self.seed, config, parts, optimizer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[checkpoint_files.KEY] = self.identity() | {
            "updater": {"skipped_in_a_row": self.updater.skipped_in_a_row},
            "idle_steps": self.idle_steps.causes,
            "frozen": {name: x.state_dict() for name, x in self.objective.frozen_models().items()},
            "metrics": {name: float(value) for name, value in self.metrics.items()},
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        now, optimizer = self.identity(), self.make_optimizer
        saved = saved_state.admit(self.trainer, checkpoint, now, self.objective, optimizer)
        loop.restore(self.trainer, checkpoint)
        if self.trainer.state.fn != "fit":
            scheduled = checkpoint.get(checkpoint_files.SCHEDULED_BLOCK_SIZE)
            self.policy.block_size = scheduled or self.policy.block_size
            return
        self.updater.skipped_in_a_row = saved["updater"]["skipped_in_a_row"]
        if saved_state.is_resume(self.trainer):  # a fork must make an update of its own
            self.idle_steps.causes = saved.get("idle_steps")
        self.metrics.update(saved["metrics"])
        for name, model in self.objective.frozen_models().items():
            model.load_state_dict(saved["frozen"].get(name), self.policy, self.backend.gather)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, map_location: Any = None, **arguments: Any
    ) -> Self:
        """From a checkpoint of any strategy, or a run's folder. `arguments` replace saved ones."""
        path = find_checkpoint(str(checkpoint_path), None)
        arguments.pop("strict", None)  # weights that do not fit are always refused
        checkpoint = checkpoint_files.read(path, True, arguments.pop("weights_only", None))
        takes = inspect.signature(cls).parameters  # a subclass may have others
        takes_any = any(x.kind is x.VAR_KEYWORD for x in takes.values())
        if takes_any or "policy" in takes:
            arguments.setdefault("policy", saved_config(checkpoint, path))
        for name, value in checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}).items():
            if name not in arguments and (takes_any or name in takes):
                arguments[name] = hyperparameters.build(value, name)
        module = cls(**arguments)
        module.policy = restore_policy(load_policy(module.policy_config), checkpoint, path)
        weights = checkpoint["state_dict"].items()
        own = {k.removeprefix("objective."): w for k, w in weights if k.startswith("objective.")}
        module._objective_weights = own
        return module.to(map_location if isinstance(map_location, str | torch.device) else "cpu")

    def on_train_batch_end(self, *_: Any) -> None:
        loop.agree_to_stop(self.trainer, self.ranks)

    def on_validation_end(self) -> None:
        loop.agree_to_stop(self.trainer, self.ranks)

    @property
    def data(self) -> DataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def total_steps(self) -> int | None:
        """The run's length, which schedules ramp over; None if it is open-ended."""
        return loop.total_steps(self.trainer)

    def record(self, metrics: Mapping[str, float]) -> None:
        """Log metrics against the current step, for every logger and for monitoring callbacks."""
        self._recorded.update(metrics)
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

    def _hook(self, name: str, *arguments: Any) -> None:
        loop.call_hook(self.trainer, name, *arguments)

    def _sampler(self, number: int) -> Sampler:
        temperature = max(self.rollout.temperature or 1.0, TINY)
        # Held-out losses are compared across steps, so their canvas must follow no schedule.
        decoding = self.rollout if number else next(iter(self.evaluation.values()), self.rollout)
        parts = (self.update.micro_batch_tokens, self.policy, self.backend, self.ranks, self.work)
        step = Step(number, self.seed, temperature, *parts, max_new_tokens=decoding.max_new_tokens)
        return Sampler(step, self.data, self.engine, partial(self._hook, "on_poll"), self._engines)

    def _evaluate(self, sets: list[EvalSet]) -> EvaluationResult:
        options, step = EvaluationOptions(), self.trainer.global_step
        self._hook("on_evaluation_start", options)
        trained = step and self.trainer.state.fn == "fit"
        stage = self.data.stream.batch(step).stage if trained else None
        parts = (self.evaluation, self.objective, self.updater, options)
        with self.phase("evaluate"):
            return Evaluator(self._sampler(0), *parts).evaluate(sets, step, stage)

    def _return(self, metrics: dict[str, float]) -> None:
        """Make them the result of `Trainer.validate` or `Trainer.test`."""
        self.metrics.update(metrics)
        self.log_dict(metrics, batch_size=1, sync_dist=True)

    def _load_policy(self, dtype: torch.dtype = torch.float32) -> None:
        if not hasattr(self, "policy"):
            self.policy = load_policy(self.policy_config, dtype)

    def _load_objective(self) -> None:
        weights, self._objective_weights = self._objective_weights, None
        # A teacher or reference is the starting model, and not the checkpoint's.
        config, trained = self.trained_from or self.policy_config, weights is not None
        trained |= bool(self.trained_from and self.objective.frozen_models())
        start = load_policy(config) if trained else self.policy
        self.objective.load(start, config, self.backend.compute_dtype)
        if weights and weights.keys() == self.objective.state_dict().keys():
            self.objective.load_state_dict(weights)
