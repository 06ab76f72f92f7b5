"""DPO and IPO, with a response's evidence lower bound in place of its log-likelihood."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_difrl.errors import require
from lit_difrl.training.example import Example
from lit_difrl.training.frozen import Frozen
from lit_difrl.training.head import Tokens
from lit_difrl.training.objective import Objective, Setting
from lit_difrl.training.step import Step
from lit_difrl.types import Origin, Row, Sample


def bound_example(sample: Sample, step: Step) -> Example:
    """An example whose log-probabilities, times `data["scale"]`, sum to the lower bound."""
    states, scale = step.blocks(sample).bound()
    return Example(sample, states, {"scale": torch.from_numpy(scale)})


def lower_bound(example: Example, logprobs: Tensor) -> float:
    return float((logprobs.double() * example.data["scale"]).sum())


class DPO(Objective):
    """Direct preference optimisation on the rows' `chosen` and `rejected` responses.

    Args:
        beta: Higher keeps the policy closer to the reference.
        reference: A block-diffusion model with the policy's tokenizer. null: the starting model.
        offload: Keep the reference on the CPU between uses.
    """

    offline = True

    def __init__(self, beta: float = 0.1, reference: str | None = None, offload: bool = False):
        super().__init__()
        self.beta, self.reference = beta, Frozen(reference, offload)

    def pair_loss(self, margin: Tensor) -> Tensor:
        """From the policy's gain over the reference on `chosen`, less that on `rejected`."""
        return -F.logsigmoid(self.beta * margin)

    def check(self, setting: Setting) -> None:
        require(type(self).__name__, (self.beta > 0, "beta must be above 0"))
        setting.require_rows(type(self).__name__, "chosen")
        setting.require_reference(type(self).__name__, self.reference.name)

    def frozen_models(self) -> dict[str, Frozen]:
        return {"reference": self.reference}

    def origins(self, row: Row, chance: float) -> tuple[Origin, ...]:
        return () if row.chosen is None or row.rejected is None else ("chosen", "rejected")

    def prepare(self, samples: list[Sample], step: Step) -> list[Example]:
        whole = {s.slot for s in samples if s.origin == "chosen"}
        whole &= {s.slot for s in samples if s.origin == "rejected"}
        return [bound_example(sample, step) for sample in samples if sample.slot in whole]

    def annotate(self, examples: list[Example], step: Step) -> None:
        with self.reference.use(step.policy, step.backend.device) as reference:
            for example, logprobs in zip(examples, step.logprobs(examples, reference), strict=True):
                example.data["reference"] = lower_bound(example, logprobs)

    def before_update(self, examples: list[Example], step: Step) -> None:
        """Find each pair's loss and its slope, since a pair may span chunks and micro-batches."""
        pairs: dict[int, dict[str, tuple[Example, float]]] = {}
        for example, logprobs in zip(examples, step.logprobs(examples), strict=True):
            gain = lower_bound(example, logprobs) - float(example.data["reference"])
            pairs.setdefault(example.sample.slot, {})[example.sample.origin] = (example, gain)
        for pair in pairs.values():
            (chosen, chosen_gain), (rejected, rejected_gain) = pair["chosen"], pair["rejected"]
            margin = chosen_gain - rejected_gain
            slope, loss = torch.func.grad_and_value(self.pair_loss)(torch.tensor(margin))
            each = float(loss) / (chosen.size + rejected.size)
            chosen.data |= {"slope": float(slope), "loss": each}
            rejected.data |= {"slope": -float(slope), "loss": each}
            step.log("train/preference_accuracy", (margin > 0) + (margin == 0) / 2)
            step.log("train/margin", self.beta * margin)
            step.log("train/chosen_reward", self.beta * chosen_gain)
            step.log("train/rejected_reward", self.beta * rejected_gain)

    def token_weights(self, examples: Sequence[Example]) -> list[float]:
        return [2 / len(examples) for _ in examples]

    def loss(self, tokens: Tokens, step: Step) -> Tensor:
        """Over a pair's tokens, this sums to the pair's loss and has the same gradient."""
        logprob, data = tokens.logprob(), tokens.data
        return data["loss"] + data["slope"] * data["scale"] * (logprob - logprob.detach())


class IPO(DPO):
    """Identity preference optimisation: the margin is pulled to 1 / (2 * beta), and no further."""

    def pair_loss(self, margin: Tensor) -> Tensor:
        return (margin - 1 / (2 * self.beta)) ** 2
