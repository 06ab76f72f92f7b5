"""The matrix products of a round, in the form that is fastest on each device.

On a CPU, MKL is slow at `inputs @ weight.T` for as few tokens as a round has. It is quicker at
the same product with the weight first, `(weight @ inputs.T).T`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lit_difrl.policy.vocabulary import EXCLUDED, logits_without

# So few words' logits are still in the processor's cache when they are transposed.
WORDS_AT_ONCE = 2048


def _runs_on_mkl(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkl.is_available()


def batched_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` with an fp32 result."""
    if left.is_cuda and right.dtype != torch.float32:
        return torch.bmm(left.to(right.dtype), right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def round_logits(hidden: Tensor, weight: Tensor, mask_id: int) -> Tensor:
    """What `logits_without` gives."""
    if not _runs_on_mkl(weight):
        return logits_without(hidden, weight, mask_id)
    logits = hidden.new_empty(len(hidden), len(weight))
    for start in range(0, len(weight), WORDS_AT_ONCE):
        words = slice(start, start + WORDS_AT_ONCE)
        logits[:, words] = torch.mm(weight[words], hidden.T).T
    logits[:, mask_id] = EXCLUDED
    return logits


def _weight_first(layer: nn.Linear, inputs: Tensor) -> Tensor:
    output = torch.mm(layer.weight, inputs[0].T).T[None]
    return output if layer.bias is None else output + layer.bias


class Projections:
    """The stock linear layers of a model's body that run on MKL."""

    def __init__(self, body: nn.Module) -> None:
        self.layers = [
            layer
            for layer in body.modules()
            if type(layer) is nn.Linear
            and "forward" not in vars(layer)
            and _runs_on_mkl(layer.weight)
        ]

    @contextmanager
    def weight_first(self) -> Iterator[None]:
        """Use the quicker form on one row of tokens. The model is left as it was found."""
        try:
            for layer in self.layers:
                vars(layer)["forward"] = partial(_weight_first, layer)
            yield
        finally:
            for layer in self.layers:
                vars(layer).pop("forward", None)
