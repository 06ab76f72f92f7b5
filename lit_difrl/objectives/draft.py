"""Training a drafter: distillation in which the frozen model's own clean rows are the teacher."""

from __future__ import annotations

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lit_difrl import draws
from lit_difrl.bounds import Divisor, PositiveShare
from lit_difrl.errors import require
from lit_difrl.objectives.divergences import kl, total_variation
from lit_difrl.training.example import Example
from lit_difrl.training.forward import logprob
from lit_difrl.training.head import Tokens
from lit_difrl.training.objective import Mean, Objective, Setting
from lit_difrl.training.states import DraftStates
from lit_difrl.training.step import Step
from lit_difrl.types import Sample


class Draft(Objective):
    """Each noisy row learns what the clean row at its position predicts.

    Args:
        anchors: The share of a response's positions that get a state, drawn afresh in each pass.
        decay: The chance that a state has one more row, up to the drafter's `tokens`. So depth j
            weighs decay ** (j - 1), and the engine may run as few rows as it can afford.
        teacher_temperature: Divides the clean rows' logits.
        divergence: Forward KL, or total variation.
        mean: Average the loss per sequence and then over sequences, or over all tokens.
    """

    drafts = True

    def __init__(
        self,
        anchors: PositiveShare = 0.5,
        decay: PositiveShare = 0.6,
        teacher_temperature: Divisor = 0.5,
        divergence: Literal["kl", "tv"] = "kl",
        mean: Mean = "token",
    ) -> None:
        super().__init__(mean)
        self.anchors, self.decay = anchors, decay
        self.teacher_temperature, self.divergence = teacher_temperature, divergence

    def check(self, setting: Setting) -> None:
        long_enough = setting.rollout.max_new_tokens >= 2
        require("Draft", (long_enough, "rollout.max_new_tokens must be at least 2"))

    def prepare(self, samples: list[Sample], step: Step) -> list[Example]:
        return [self._example(s, step, 0) for s in samples if s.trajectory.length >= 2]

    def redraw(self, example: Example, step: Step, number: int) -> Example:
        return self._example(example.sample, step, number)

    def loss(self, tokens: Tokens, step: Step) -> Tensor:
        assert tokens.own is not None and step.policy.drafter is not None
        teacher = step.policy.logits(tokens.own, tokens.head_weight)
        trained = logprob(teacher, tokens.targets, step.temperature)
        step.log("train/logprob_gap", (trained - tokens.data["sampled"]).abs())
        logits = tokens.logits.detach()
        right = logits.gather(1, tokens.targets[:, None])[:, 0] == logits.amax(-1)
        for depth in range(1, step.policy.drafter.config.tokens + 1):
            there = tokens.data["depth"] == depth
            step.log(f"train/acceptance/{depth}", (right & there).sum(), there.sum())
        # Smaller probabilities would end as denormal gradients, which a CPU is slow to multiply.
        log_p = teacher.div_(self.teacher_temperature).log_softmax(-1).clamp_(min=-60)
        return (kl if self.divergence == "kl" else total_variation)(log_p, tokens.log_softmax)

    def _example(self, sample: Sample, step: Step, number: int) -> Example:
        drafter, trajectory = step.policy.drafter, sample.trajectory
        assert drafter is not None
        key, depths = step.key(sample.slot, sample.index, number), np.arange(drafter.config.tokens)
        # A state's first row stands where a token of the response does, and drafts the next.
        ranks = draws.uniform(draws.key(key, "anchor"), np.arange(trajectory.length - 1)).argsort()
        places = np.sort(ranks[: max(1, round(self.anchors * len(ranks)))])[:, None]
        wide = draws.uniform(draws.key(key, "width"), places) < self.decay**depths
        rows = wide & (places + depths + 1 < trajectory.length)
        starts = places[:, 0] + len(trajectory.prompt_ids)
        if drafter.config.bidirectional:  # masks hide these from all but the Markov head
            noise = np.take(trajectory.token_ids, places + depths, mode="clip")
        else:
            noise = drafter.noise(key, places, depths)
        example = Example(sample, DraftStates(starts, rows, rows, np.zeros_like(rows), noise))
        example.data["depth"] = torch.from_numpy(np.nonzero(rows)[1] + 1)
        example.data["sampled"] = example.pick(trajectory.logprobs)
        return example
