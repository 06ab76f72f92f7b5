"""The routers' load-balancing loss (Switch Transformer, arXiv 2101.03961), over a whole update.

With E experts, f the share of scored tokens that go to each and p a token's probabilities, a
token's loss is E * sum(f * p), averaged over the layers. A pass without gradients finds f first,
so the loss is a sum over tokens, and neither micro-batches nor ranks change its gradient.

Shapes: N scored tokens, L layers with a router.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_difrl.policy.experts import experts_per_token
from lit_difrl.training.forward import Forward
from lit_difrl.training.plan import Minibatch
from lit_difrl.training.step import Step


@dataclass(frozen=True)
class Balance:
    """How one update's tokens are routed."""

    shares: Tensor
    """[L, E]"""
    weight: float
    """Of each token's loss."""

    @classmethod
    @torch.no_grad()
    def measure(cls, batch: Minibatch, weight: float, step: Step) -> Balance:
        """All ranks must call this."""
        chosen, counts = experts_per_token(step.policy.model.config) or 1, torch.tensor(0)
        for packed in step.micro_batches(batch.own, step.policy, step.backend.sharded):
            logits = _router_logits(Forward.run(step.policy, packed, step.backend, routed=True))
            picks = torch.zeros_like(logits).scatter_(-1, logits.topk(chosen).indices, 1)
            counts = counts + picks.count_nonzero(0).cpu()
            step.work["forward"] += len(packed.token_ids)
        total = sum(step.ranks.gather(counts), torch.tensor(0))
        tokens = sum(example.size for example in batch.everyone)
        return cls((total / tokens).to(step.backend.device), weight / tokens)

    def loss(self, forward: Forward, step: Step) -> Tensor:
        probs = _router_logits(forward).softmax(-1)
        losses = probs.shape[-1] * (probs * self.shares).sum(-1).mean(-1)
        step.log("train/router_loss", losses)
        return self.weight * losses.sum()


def _router_logits(forward: Forward) -> Tensor:
    """[N, L, E], at the rows that predict the scored tokens."""
    rows = forward.predictor_rows
    return torch.stack([x.flatten(0, -2)[rows].float() for x in forward.routers or ()], dim=1)
