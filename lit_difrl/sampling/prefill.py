"""Reading the whole blocks of several prompts in one forward."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_difrl.policy import Policy
from lit_difrl.policy.attention import block_causal_spans, packed_attention


@dataclass(frozen=True)
class Prefix:
    """What decoding needs of a prompt's whole blocks."""

    layers: list[tuple[Tensor, Tensor]]
    """Each layer's keys and values, [tokens, heads, head size], of all the prompts read with it."""
    rows: NDArray[np.int64]
    """Which of those tokens are its own."""
    last_hidden: Tensor
    """Under `shift`, it predicts the next block's first token."""


def prefill(
    policy: Policy, contexts: list[tuple[int, ...]], block_size: int
) -> dict[tuple[int, ...], Prefix]:
    lengths = [len(context) for context in contexts]
    starts = np.cumsum([0, *lengths])[:-1].tolist()
    places = list(zip(starts, lengths, strict=True))
    spans = np.concatenate([block_causal_spans(n, block_size, start) for start, n in places])
    attend = packed_attention(spans, policy.device)
    layers = []

    def record(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        layers.append((key, value))
        return attend(layer, query, key, value, scale)

    token_ids = torch.tensor([token for context in contexts for token in context])
    positions = torch.cat([torch.arange(n) for n in lengths])
    hidden = policy(token_ids.to(policy.device), positions.to(policy.device), record)
    return {
        context: Prefix(layers, start + np.arange(n), hidden[start + n - 1])
        for context, (start, n) in zip(contexts, places, strict=True)
    }
