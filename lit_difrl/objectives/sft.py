"""Supervised fine-tuning on the rows' reference responses."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from lit_difrl.bounds import Share
from lit_difrl.errors import require
from lit_difrl.training.example import Example
from lit_difrl.training.head import Tokens
from lit_difrl.training.objective import Mean, Objective, Setting
from lit_difrl.training.states import state_checks
from lit_difrl.training.step import Step
from lit_difrl.types import Sample


class SFT(Objective):
    """The negative log-likelihood of each row's `response` at masked positions.

    Args:
        states: For each block, a `random` masking, or a `coupled` pair of one and its complement.
        mask_rate: The range that each block's masking rate is drawn from.
        mean: Average the loss per sequence and then over sequences, or over all tokens.
    """

    offline = True

    def __init__(
        self,
        states: Literal["random", "coupled"] = "random",
        mask_rate: tuple[Share, Share] = (0.0, 1.0),
        mean: Mean = "token",
    ) -> None:
        super().__init__(mean)
        self.states, self.mask_rate = states, mask_rate

    def check(self, setting: Setting) -> None:
        require("SFT", *state_checks(self.states, 1, self.mask_rate))
        setting.require_rows("SFT", "response")

    def prepare(self, samples: list[Sample], step: Step) -> list[Example]:
        coupled = self.states == "coupled"
        return [Example(s, step.blocks(s).random(self.mask_rate, coupled)) for s in samples]

    def loss(self, tokens: Tokens, step: Step) -> Tensor:
        return -tokens.logprob()
