"""GSPO (arXiv 2507.18071): one clipped ratio for each response."""

from __future__ import annotations

from torch import Tensor

from lit_difrl.bounds import Margin, Share
from lit_difrl.objectives.advantages import Values, group_advantages
from lit_difrl.objectives.group_relative import GroupRelative
from lit_difrl.objectives.groups import Truncation
from lit_difrl.objectives.ratios import clipped_gain
from lit_difrl.objectives.sequence import Scores
from lit_difrl.training.example import Example
from lit_difrl.training.step import Step
from lit_difrl.types import Sample


class GSPO(GroupRelative):
    """Clip the geometric mean of a response's token ratios, each in the state that revealed it.

    Args:
        clip_low: The ratio is clipped below at 1 - clip_low.
        clip_high: The ratio is clipped above at 1 + clip_high.
        truncated: A response cut off by the length limit counts as `wrong`, or is left out
            (`drop`), or `keep`s its grade.
    """

    def __init__(
        self, clip_low: Share = 3e-4, clip_high: Margin = 4e-4, truncated: Truncation = "keep"
    ) -> None:
        super().__init__()
        self.clip_low, self.clip_high, self.truncated = clip_low, clip_high, truncated

    def advantages(self, rewards: list[float]) -> Values:
        return group_advantages(rewards, standardize=True)

    def draw(self, sample: Sample, step: Step, number: int) -> Example:
        return Example(sample, step.blocks(sample).rounds(once=True))

    def sequence_loss(self, scores: Scores, step: Step) -> Tensor:
        log_ratio = (scores.current - scores.old) / scores.lengths
        advantage = scores.data["advantage"]
        return -clipped_gain(log_ratio, advantage, self.clip_low, self.clip_high, step)
