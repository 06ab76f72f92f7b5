"""Mixtures of experts. transformers holds a layer's experts in tensors [experts, ...]."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from lit_difrl.policy.model import whole_shape


def experts_per_token(config: Any) -> int | None:
    return getattr(config, "num_experts_per_tok", None)


def active_size(weight: Tensor, config: Any) -> int:
    """How many of its numbers one token meets."""
    shape, chosen = whole_shape(weight), experts_per_token(config)
    return math.prod([chosen, *shape[1:]] if chosen and len(shape) == 3 else shape)
