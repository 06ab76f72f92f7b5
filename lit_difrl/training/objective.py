"""The plug-in that says what the update optimises."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lit_difrl.data.stream import PromptStream
from lit_difrl.errors import UserError, require_bounds
from lit_difrl.policy import ModelInfo, Policy, PolicyConfig, inspect_model
from lit_difrl.sampling import Decoding
from lit_difrl.training.example import Example
from lit_difrl.training.forward import Forward
from lit_difrl.training.frozen import Frozen
from lit_difrl.training.head import Tokens
from lit_difrl.training.step import Step
from lit_difrl.types import Configurable, Origin, Row, Sample

log = logging.getLogger(__name__)

Mean = Literal["sequence", "token"]
_LACKING = {
    "graders": "cannot be graded (they need an answer or tests, a grader, and a domain that is "
    "not in data.ungraded_domains)",
    "response": "have no `response`",
    "chosen": "have no pair of `chosen` and `rejected`",
}


@dataclass(frozen=True)
class Setting:
    """What is known of a run before any weights are loaded."""

    model: ModelInfo
    rollout: Decoding
    samples_per_prompt: int
    stream: PromptStream
    causal: bool
    """Whether the policy runs autoregressively: in blocks of one, with a shift."""
    mixed: bool = False
    """Whether the loss has several terms, so that one may train on the rows another leaves out."""

    def require_reference(self, owner: str, name: str | None) -> None:
        """Refuse a named reference model that has never learnt to denoise."""
        if name and not self.causal and inspect_model(name).autoregressive:
            raise UserError(f"{owner}: the reference {name} must be a block-diffusion model")

    def require_rows(self, owner: str, field: Literal["graders", "response", "chosen"]) -> None:
        """Refuse training data in which no row has that field, and warn if only some do.

        A source in which no row can be graded is refused even beside others.
        """
        total = self.stream.row_count
        lacking = total - self.stream.has(field)
        sources = self.stream.ungradable() if field == "graders" else []
        if lacking == total:
            problem = f"{owner} cannot train: all {total} training rows {_LACKING[field]}"
            raise UserError("\n".join([problem, *sources]))
        if sources and not self.mixed:
            raise UserError("\n".join(f"{owner} cannot train on {each}" for each in sources))
        if lacking:
            log.warning(f"{owner} leaves out {lacking} of {total} rows, which {_LACKING[field]}")


class Objective(Configurable, nn.Module):
    """What to optimise. A subclass needs only `prepare` and `loss`.

    A step calls `origins`, `prepare`, `redraw` and `annotate`, and then for each update
    `before_update` and `loss`. All but `loss` are called on every rank, even one with no
    examples.

    Args:
        mean: Average the loss per sequence and then over sequences, or over all tokens.
    """

    offline = False
    """Whether it trains on the rows' own responses alone, with no rollout."""
    drafts = False
    """Whether it trains a drafter, and not the model."""

    def __init__(self, mean: Mean = "sequence") -> None:
        super().__init__()
        require_bounds(type(self).__name__, {"mean": Mean}, {"mean": mean})  # in any subclass
        self.mean = mean

    def prepare(self, samples: list[Sample], step: Step) -> list[Example]:
        """What to train on. Every rank gets all the samples, and must give the same answer."""
        raise NotImplementedError(f"{type(self).__name__} must define prepare")

    def loss(self, tokens: Tokens, step: Step) -> Tensor:
        """The loss at each token of a chunk. Its gradient flows through `tokens.logits` only."""
        raise NotImplementedError(f"{type(self).__name__} must define loss")

    def check(self, setting: Setting) -> None:
        """Raise `UserError` for a run that cannot work."""

    def origins(self, row: Row, chance: float) -> tuple[Origin, ...]:
        """Where the row's responses come from. `chance` is a draw between 0 and 1."""
        if self.offline:
            return () if row.response is None else ("response",)
        return ("rollout",)

    def annotate(self, examples: list[Example], step: Step) -> None:
        """Add to the `data` of this rank's examples, before the weights move."""

    def before_update(self, examples: list[Example], step: Step) -> None:
        """Add to the `data` of this rank's examples in the update that is about to run."""

    def redraw(self, example: Example, step: Step, number: int) -> Example:
        """What stands for it in pass `number`, from 1 on. All ranks call this for all."""
        return example

    def hidden_loss(self, forward: Forward, step: Step) -> Tensor | None:
        """A further loss at each token, from hidden states. Own parameters are used here."""
        return None

    def token_weights(self, examples: Sequence[Example]) -> list[float]:
        """The weight of each example's tokens, given an update's examples on all ranks."""
        if self.mean == "sequence":
            return [1 / (example.size * len(examples)) for example in examples]
        tokens = sum(example.size for example in examples)
        return [1 / tokens for _ in examples]

    def frozen_models(self) -> dict[str, Frozen]:
        return {}

    def load(self, policy: Policy, config: PolicyConfig, dtype: torch.dtype) -> None:
        """Load other models, while the policy still is the starting model."""
        for frozen in self.frozen_models().values():
            frozen.load(policy, dtype)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Optimizer groups of its own parameters. `lr_scale` multiplies a group's learning rate."""
        own = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return [{"params": own}] if own else []

    def parts(self) -> list[tuple[str, float, Objective]]:
        """The name, weight and objective of each term of the loss."""
        return [("", 1.0, self)]
