"""The head and the loss, a chunk of tokens at a time.

A chunk's gradient is taken as soon as its loss is, so its logits are freed before the next
chunk's exist and are never computed twice.

Shapes: N tokens in a chunk, V vocabulary, H hidden size.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lit_difrl.policy.linear import linear
from lit_difrl.policy.vocabulary import aligned_parts, chunk_rows, exclude
from lit_difrl.training.forward import Forward, logprob


@dataclass(frozen=True)
class Tokens:
    """A chunk of scored tokens, as a loss sees them."""

    logits: Tensor
    """[N, V], in fp32 and with the mask token left out."""
    targets: Tensor
    """[N], the response's own tokens."""
    masks_left: Tensor
    """[N], the masked positions in each token's state."""
    data: dict[str, Tensor]
    """[N, ...] for each entry of the examples' `data`."""
    head_weight: Tensor
    """[V, H], without a gradient."""
    own: Tensor | None = None
    """[N, H], without a gradient: each token's own hidden state, or a drafted one's teacher's."""

    @cached_property
    def log_softmax(self) -> Tensor:
        """[N, V]"""
        return self.logits.log_softmax(-1)

    def logprob(self, temperature: float = 1.0) -> Tensor:
        """[N]: the log-probability of each target."""
        if temperature == 1:
            return self.log_softmax.gather(1, self.targets[:, None])[:, 0]
        return logprob(self.logits, self.targets, temperature)

    def entropy(self) -> Tensor:
        """[N], without a gradient."""
        logs = self.log_softmax.detach()
        return -logs.exp().mul_(logs).sum(-1)


class _WithGradients(torch.autograd.Function):
    """Puts a loss whose gradients are already known into the graph."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, head: ChunkedHead) -> Tensor:
        ctx.gradients = head.d_hidden, head.d_weight
        return head.total.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (d_hidden, d_weight), ctx.gradients = ctx.gradients, None
        return d_hidden.mul_(scale), None if d_weight is None else d_weight.mul_(scale), None


class ChunkedHead:
    """Sums weighted token losses over one micro-batch's hidden states [T, H]."""

    def __init__(self, hidden: Tensor, weight: Tensor, dtype: torch.dtype) -> None:
        self._inputs = hidden, weight
        self.weight = weight.detach().to(dtype)
        self.training = torch.is_grad_enabled()
        self.total = hidden.new_zeros((), dtype=torch.float32)
        self.d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        self.d_weight: Tensor | None = None
        if self.training and weight.requires_grad:
            self.d_weight = torch.zeros_like(weight, dtype=torch.float32)

    def add(self, forward: Forward, loss: Callable[[Tokens], Tensor]) -> Tensor:
        """Add `loss` at the forward's scored tokens. Returns their weighted sum."""
        total, size = torch.zeros_like(self.total), chunk_rows(self.weight)
        names = forward.reads[0].example.data if forward.reads else ()
        data = {name: forward.data(name) for name in names}
        for start in range(0, len(forward.targets), size):
            chunk = slice(start, start + size)
            rows = forward.predictor_rows[chunk]
            hidden = forward.hidden.detach()[rows].to(self.weight.dtype)
            logits = forward.model.logits(hidden, self.weight)
            tokens = Tokens(
                logits.requires_grad_(self.training),
                forward.targets[chunk],
                forward.masks_left[chunk],
                {name: values[chunk] for name, values in data.items()},
                self.weight,
                forward.hidden.detach()[forward.own_rows[chunk]],
            )
            weighted = (loss(tokens) * forward.weights[chunk]).sum()
            total += weighted.detach()
            if self.training:
                (d_logits,) = torch.autograd.grad(weighted, logits)
                if cap := forward.model.architecture.logits.cap:
                    d_logits = d_logits * (1 - (logits.detach() / cap) ** 2)
                d_logits = d_logits.contiguous()
                self._accumulate(rows, hidden, exclude(d_logits, forward.model.mask_id, 0))
        self.total += total
        return total

    def loss(self) -> Tensor:
        """All that was added, attached to the hidden states and the head's weight."""
        return _WithGradients.apply(*self._inputs, self)

    def _accumulate(self, rows: Tensor, hidden: Tensor, d_logits: Tensor) -> None:
        for part in aligned_parts(self.weight):
            d_part = d_logits[:, part].to(hidden.dtype)
            self.d_hidden.index_add_(0, rows, linear(d_part, self.weight[part].T).float())
            if self.d_weight is not None and hidden.dtype == self.d_weight.dtype:
                self.d_weight[part].addmm_(d_part.T, hidden)
            elif self.d_weight is not None:
                self.d_weight[part] += d_part.T @ hidden
