"""Drawing candidates, and the four rules that choose which of them to reveal.

Shapes: R masked positions, V vocabulary, N sequences, B block size. Nothing here waits for a
tensor's value on the host.
"""

import torch
from torch import Tensor

from lit_difrl.sampling.config import Decoding

GROUP = 256


def _inverse_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    # Rounding in the running sum must never select an entry of weight 0.
    cumulative = weights.cumsum(-1) * (weights > 0)
    target = uniform[:, None] * cumulative.amax(-1, keepdim=True)
    return (cumulative >= target).byte().argmax(-1)


def _categorical(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a group of ids, then an id in it: two short running sums in place of one long one."""
    width = weights.shape[1]
    whole = width // GROUP * GROUP
    groups = weights[:, :whole].unflatten(1, (whole // GROUP, GROUP)).sum(-1)
    groups = torch.cat([groups, weights[:, whole:].sum(-1, keepdim=True)], dim=1)
    first = _inverse_cdf(groups, uniforms[:, 0]) * GROUP
    ids = first[:, None] + torch.arange(GROUP, device=weights.device)
    members = weights.gather(1, ids.clamp(max=width - 1)) * (ids < width)
    return first + _inverse_cdf(members, uniforms[:, 1])


def _filtered(probs: Tensor, top_k: int | None, top_p: float) -> Tensor:
    if top_k is None and top_p == 1:
        return probs
    top = probs.topk(min(top_k or probs.shape[1], probs.shape[1])).values
    if top_p < 1:
        before = top.cumsum(-1) - top
        top = top.masked_fill(before >= top_p * top.sum(-1, keepdim=True), torch.inf)
    return probs * (probs >= top.amin(-1, keepdim=True))


def draw(logits: Tensor, uniforms: Tensor, decoding: Decoding) -> tuple[Tensor, Tensor, Tensor]:
    """From logits [R, V] and uniforms [R, 2]: candidates, log-probabilities and certainties [R].

    A certainty is the candidate's confidence, or minus the entropy under entropy unmasking, both
    from the plain softmax. The log-probability is NaN where the logits are not all finite.
    """
    plain = logits.softmax(-1)
    temperature = decoding.temperature
    tempered = plain if temperature in (0, 1) else (logits / temperature).softmax(-1)
    if temperature == 0:
        candidates = logits.max(-1).indices
    else:
        candidates = _categorical(_filtered(tempered, decoding.top_k, decoding.top_p), uniforms)
    logprobs = tempered.gather(1, candidates[:, None])[:, 0].log()
    logprobs = logprobs.where(logits.sum(-1).isfinite(), torch.nan)
    if decoding.unmasking == "entropy":
        return candidates, logprobs, -torch.special.entr(plain).sum(-1)
    return candidates, logprobs, plain.gather(1, candidates[:, None])[:, 0]


def choose(certainty: Tensor, masked: Tensor, quota: Tensor, decoding: Decoding) -> Tensor:
    """Which of the masked positions [N, B] to reveal, given each sequence's quota [N]."""
    if decoding.unmasking == "sequential":
        return masked & (masked.cumsum(-1) <= quota[:, None])
    ranked, order = certainty.masked_fill(~masked, -torch.inf).sort(descending=True, stable=True)
    reveal = torch.arange(masked.shape[1], device=masked.device) < quota[:, None]
    if decoding.unmasking == "dynamic":
        reveal = reveal | (ranked > decoding.threshold)
    elif decoding.unmasking == "entropy":
        reveal = reveal | (-ranked.cumsum(-1) < decoding.entropy_bound)
    return masked & torch.zeros_like(masked).scatter(1, order, reveal)


def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The probabilities and ids [R, count] of each row's likeliest tokens."""
    chances, ids = logits.softmax(-1).topk(min(count, logits.shape[1]))
    return chances.nan_to_num(), ids
