"""ESPO (github.com/ML-GSAI/ESPO): one clipped ratio for each response, of lower bounds."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from lit_difrl.bounds import Count, Margin, Share, Weight
from lit_difrl.errors import require
from lit_difrl.objectives.advantages import Values
from lit_difrl.objectives.group_relative import GroupRelative
from lit_difrl.objectives.groups import Truncation
from lit_difrl.objectives.ratios import clipped_gain, reference_check
from lit_difrl.objectives.sequence import Scores
from lit_difrl.training.example import Example
from lit_difrl.training.objective import Setting
from lit_difrl.training.states import States
from lit_difrl.training.step import Step
from lit_difrl.types import Sample


class ESPO(GroupRelative):
    """Put a response's evidence lower bound in place of its log-likelihood, in ratio and KL.

    Args:
        masks: How many masks, each with its complement, estimate the bound in each pass.
        clip_low: The ratio is clipped below at 1 - clip_low.
        clip_high: The ratio is clipped above at 1 + clip_high.
        kl_weight: Multiplies half the squared distance from the reference's bound, per token.
        reference: The reference model. null: the starting model.
        truncated: A response cut off by the length limit counts as `wrong`, or is left out
            (`drop`), or `keep`s its grade.
        offload: Keep the reference on the CPU between uses.
    """

    def __init__(
        self,
        masks: Count = 2,
        clip_low: Share = 0.2,
        clip_high: Margin = 0.2,
        kl_weight: Weight = 0.01,
        reference: str | None = None,
        truncated: Truncation = "keep",
        offload: bool = False,
    ) -> None:
        super().__init__("sequence", kl_weight > 0, reference, offload)
        self.masks, self.kl_weight, self.truncated = masks, kl_weight, truncated
        self.clip_low, self.clip_high = clip_low, clip_high

    def check(self, setting: Setting) -> None:
        require("ESPO", reference_check(self.kl_weight, self.use_reference))
        super().check(setting)

    def advantages(self, rewards: list[float]) -> Values:
        """Against the mean of the group's other rewards."""
        return super().advantages(rewards) * len(rewards) / (len(rewards) - 1)

    def draw(self, sample: Sample, step: Step, number: int) -> Example:
        blocks = step.blocks(sample)
        drawn = [blocks.remasked(number, mask).coupled_bound() for mask in range(self.masks)]
        states, scales = zip(*drawn, strict=True)
        scale = torch.from_numpy(np.concatenate(scales)) / self.masks
        return Example(sample, States.join(states), {"scale": scale})

    def sequence_loss(self, scores: Scores, step: Step) -> Tensor:
        log_ratio = (scores.current - scores.old) / scores.lengths
        advantage = scores.data["advantage"]
        gain = clipped_gain(log_ratio, advantage, self.clip_low, self.clip_high, step)
        if not self.kl_weight:
            return -gain
        return self.kl_weight * (scores.current - scores.reference) ** 2 / 2 / scores.lengths - gain
