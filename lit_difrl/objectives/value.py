"""The value model of TraceRL."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor, nn

from lit_difrl.bounds import Ceiling, PositiveWeight
from lit_difrl.policy import Policy, PolicyConfig, load_policy
from lit_difrl.training.example import Example
from lit_difrl.training.forward import Forward
from lit_difrl.training.step import Step
from lit_difrl.types import Configurable


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old + (values - old).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


class ValueModel(Configurable, nn.Module):
    """A linear head that predicts each token's return from the state it was revealed from.

    Args:
        backbone: Read the policy's hidden states (`shared`), or train a second copy of the
            starting model (`own`).
        lr_scale: Its learning rate, as a multiple of the policy's.
        clip: How far a value may move from the rollout's before its gradient is cut.
        loss_weight: Multiplies the value loss.
    """

    def __init__(
        self,
        backbone: Literal["shared", "own"] = "shared",
        lr_scale: PositiveWeight = 5.0,
        clip: Ceiling = 0.2,
        loss_weight: PositiveWeight = 1.0,
    ) -> None:
        super().__init__()
        self.backbone, self.lr_scale = backbone, lr_scale
        self.clip, self.loss_weight = clip, loss_weight
        self.body: Policy | None = None

    def load(self, policy: Policy, config: PolicyConfig) -> None:
        if hasattr(self, "head"):
            return
        self.head = nn.Linear(policy.hidden_size, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        if self.backbone == "own":
            self.body = load_policy(config)
            self.body.model.set_output_embeddings(nn.Identity())

    def read(self, examples: list[Example], step: Step) -> list[Tensor]:
        """The value of each example's scored tokens, without gradients."""
        return step.read(examples, self._values, self.body)

    def loss(self, forward: Forward, step: Step) -> Tensor:
        values = self._values(forward.through(self.body) if self.body else forward)
        losses = value_loss(values, forward.data("value"), forward.data("return"), self.clip)
        step.log("train/value", values)
        step.log("train/value_loss", losses)
        return self.loss_weight * losses

    def _values(self, forward: Forward) -> Tensor:
        return self.head(forward.own.to(self.head.weight.dtype))[:, 0].float()
