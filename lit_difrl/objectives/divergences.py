"""Divergences between a teacher's p and a student's q, from log-probabilities [N, V] to [N]."""

import math

import torch
from torch import Tensor

from lit_difrl.policy.vocabulary import EXCLUDED


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def total_variation(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() - log_q.exp()).abs().sum(-1) / 2


def jensen_shannon(log_p: Tensor, log_q: Tensor, alpha: float) -> Tensor:
    log_m = torch.logaddexp(log_p + math.log(alpha), log_q + math.log(1 - alpha))
    return alpha * kl(log_p, log_m) + (1 - alpha) * kl(log_q, log_m)


def with_rest(logprobs: Tensor, ids: Tensor) -> Tensor:
    """[N, K + 1]: the tokens `ids` [N, K], and all the others as one more."""
    # Summed directly: 1 minus the top's mass rounds to 0 for a confident model.
    rest = logprobs.scatter(1, ids, EXCLUDED).logsumexp(-1, keepdim=True)
    return torch.cat([logprobs.gather(1, ids), rest], dim=1)
