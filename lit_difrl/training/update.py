"""The optimizer updates of one step."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lit_difrl import draws
from lit_difrl.bounds import Ceiling, Count, Limit, Weight
from lit_difrl.errors import UserError, require_types
from lit_difrl.policy.memory import is_out_of_memory, release_memory
from lit_difrl.training.example import Example
from lit_difrl.training.loss import micro_batch_loss, probes
from lit_difrl.training.objective import Objective
from lit_difrl.training.packing import Packed
from lit_difrl.training.plan import Minibatch, plan_updates
from lit_difrl.training.routing import Balance
from lit_difrl.training.step import Step
from lit_difrl.types import Sample, UpdateResult

SMALLEST_BUDGET = 64
T = TypeVar("T")


@dataclass
class UpdateConfig:
    """How a rollout is cut into optimizer updates and micro-batches."""

    sequences: Limit | None = None
    """The most sequences in one update, over all ranks. A preference pair counts as one.
    null: the whole rollout."""
    passes: Count = 1
    """How many times each rollout is trained on."""
    micro_batch_tokens: Limit = 4096
    """The tokens in one forward on one rank. It changes memory and speed, not the gradient."""
    max_grad_norm: Ceiling | None = 1.0
    """Clip the gradient to this norm. null: do not clip."""
    max_skipped: Limit = 5
    """Stop the run after this many updates in a row whose loss or gradient is not finite."""
    router_loss: Weight = 0.0
    """The weight of the loss that spreads tokens over experts. It costs one more forward."""
    max_idle_steps: Limit = 10
    """Stop the run if its first so many steps make no update."""

    def __post_init__(self) -> None:
        require_types("model.update", UpdateConfig, vars(self))


class Updater:
    """Turns graded samples into optimizer updates. All ranks call it with all the samples."""

    def __init__(self, config: UpdateConfig) -> None:
        self.config = config
        self.skipped_in_a_row = 0
        self._budget_that_fits: float = math.inf

    def train(
        self, objective: Objective, samples: list[Sample], step: Step
    ) -> Iterator[UpdateResult]:
        """Make the step's updates, and yield each when it is done."""
        passes = self._prepare(objective, samples, step, self.config.sequences, self.config.passes)
        planned, queue = passes[0], list(passes[0])
        for number in range(1, len(passes)):
            noise = draws.uniform(step.key("pass", number), np.arange(len(planned)))
            queue += [passes[number][place] for place in noise.argsort(stable=True)]

        norms = []
        for index, batch in enumerate(queue):
            losses = self._fit(partial(self._run, objective, batch, step, index == 0), step)
            norm = step.backend.step(self.config.max_grad_norm)
            skipped = not math.isfinite(norm)
            self._count(skipped, step)
            if not skipped:
                step.moved = True
                _log_losses(objective, losses, step)
                step.log("train/grad_norm", norm)
                norms.append(norm)
            yield UpdateResult(index, len(queue), sum(losses), norm, skipped)

        if norms:
            step.log("train/grad_norm_max", max(norms))
        step.log("train/updates", len(norms))
        step.log("train/skipped_updates", len(queue) - len(norms))
        step.log("train/scored_tokens", sum(e.size for batch in planned for e in batch.everyone))

    @torch.no_grad()
    def assess(self, objective: Objective, samples: list[Sample], step: Step) -> None:
        """Log what one update on all the samples would, and change nothing."""
        for batch in self._prepare(objective, samples, step, None, 1)[0]:
            losses = self._fit(partial(self._run, objective, batch, step, probe=False), step)
            _log_losses(objective, losses, step)

    def _prepare(
        self,
        objective: Objective,
        samples: list[Sample],
        step: Step,
        sequences: int | None,
        passes: int,
    ) -> list[list[Minibatch]]:
        """Each pass's updates. All are drawn now, so that the old policy can score their states."""
        step.micro_batch_tokens = int(min(self.config.micro_batch_tokens, self._budget_that_fits))
        kept = [sample for sample in samples if not sample.dropped]
        chances = {slot: step.chance(slot) for slot in {sample.slot for sample in kept}}
        examples = []
        for number, (_, _, term) in enumerate(objective.parts()):
            wanted = [s for s in kept if s.origin in term.origins(s.row, chances[s.slot])]
            for example in term.prepare(wanted, step):
                example.part = number
                examples += [example] if example.size else []

        ranks = step.ranks
        planned = plan_updates(examples, sequences, step.key("order"), ranks.rank, ranks.size)
        later = [[_redrawn(objective, x, step, n) for x in planned] for n in range(1, passes)]
        own = list(dict.fromkeys(e for batch in chain(planned, *later) for e in batch.own))
        for number, (_, _, term) in enumerate(objective.parts()):
            self._fit(partial(term.annotate, _of_part(own, number), step), step)
        return [planned, *later]

    def _fit(self, work: Callable[[], T], step: Step) -> T:
        """Do `work`, again in smaller micro-batches if memory runs out."""
        while True:
            try:
                with step.tentatively():
                    return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                budget = step.micro_batch_tokens
                if not step.backend.can_discard or budget <= SMALLEST_BUDGET:
                    raise UserError(
                        f"out of memory in the update. Lower model.update.micro_batch_tokens (now "
                        f"{budget}) or model.rollout.max_new_tokens, or set "
                        "model.policy.gradient_checkpointing"
                    ) from error
            if torch.is_grad_enabled():
                step.backend.discard()
            release_memory()
            step.micro_batch_tokens = self._budget_that_fits = budget // 2
            warnings.warn(
                f"out of memory; micro-batches now hold {budget // 2} tokens", stacklevel=2
            )

    def _run(self, objective: Objective, batch: Minibatch, step: Step, probe: bool) -> list[float]:
        """Each term's loss over all ranks, with its gradient accumulated if gradients are on."""
        terms, backend = [term for _, _, term in objective.parts()], step.backend
        for number, (_, weight, term) in enumerate(objective.parts()):
            term.before_update(_of_part(batch.own, number), step)
            examples = _of_part(batch.everyone, number)
            for example, token_weight in zip(examples, term.token_weights(examples), strict=True):
                example.weight = weight * token_weight

        routing = self.config.router_loss if torch.is_grad_enabled() else 0.0
        balance = Balance.measure(batch, routing, step) if routing else None
        totals = torch.zeros(len(terms), device=backend.device)
        examples = batch.own + (probes(batch.own) if probe else [])
        micro_batches = step.micro_batches(examples, step.policy, in_step=True)

        def compute(packed: Packed) -> Tensor:
            losses = micro_batch_loss(terms, packed, step, balance)
            totals.add_(losses.detach())
            # A loss that is not finite spoils its gradient too, so that every rank skips it.
            return losses.sum() * (1 + 0 * losses.detach().sum())

        for packed in micro_batches:
            if torch.is_grad_enabled():
                backend.accumulate(partial(compute, packed), last=packed is micro_batches[-1])
            else:
                compute(packed)
            step.work["trained" if torch.is_grad_enabled() else "forward"] += len(packed.token_ids)
        return np.sum(step.ranks.gather(totals.tolist()), axis=0).tolist()

    def _count(self, skipped: bool, step: Step) -> None:
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if self.skipped_in_a_row >= self.config.max_skipped:
            raise UserError(
                f"the loss or gradient was not finite in {self.skipped_in_a_row} updates in a row, "
                f"so the run stops in step {step.number}. None of them moved the weights, and the "
                "saved checkpoints are intact: go back to one, with a lower learning rate"
            )


def _redrawn(objective: Objective, batch: Minibatch, step: Step, number: int) -> Minibatch:
    fresh, parts = {}, objective.parts()
    for example in batch.everyone:
        fresh[example] = parts[example.part][2].redraw(example, step, number)
        fresh[example].part = example.part
    return Minibatch(list(fresh.values()), [fresh[example] for example in batch.own])


def _of_part(examples: list[Example], number: int) -> list[Example]:
    return [example for example in examples if example.part == number]


def _log_losses(objective: Objective, losses: list[float], step: Step) -> None:
    step.log("train/loss", sum(losses))
    for (name, _, _), loss in zip(objective.parts(), losses, strict=True):
        if name:
            step.log(f"train/loss/{name}", loss)
