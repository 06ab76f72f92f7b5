"""How a model attends, and what it does around its layers, read from one traced forward.

Sampler, kernels and trainer all go by this description, so a family needs no code of its own.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from lit_difrl.policy.attention import AttentionRule

_TRACE, _TOKENS = "lit_difrl_trace", 2
_SMALL, _HUGE = 2.0**-20, 2.0**60
# Tensors that a layer may hand to its attention, which does not read them.
_PASSED_ON = ("position_ids", "cache_position")


class Unsupported(Exception):
    """Names the feature of a model that block attention cannot reproduce."""


@dataclass(frozen=True)
class LogitRule:
    """The logits are `cap * tanh(scale * head(hidden) / cap)`."""

    scale: float = 1.0
    cap: float | None = None


@dataclass(frozen=True)
class Architecture:
    """A decoder whose tokens meet only in its attention layers."""

    attention: dict[str, AttentionRule]
    """By the name of each attention module, in order."""
    heads: int
    key_heads: int
    head_size: int
    logits: LogitRule

    @property
    def rules(self) -> list[AttentionRule]:
        return list(self.attention.values())

    @property
    def layer_names(self) -> list[str]:
        return [re.sub(r"(?<=\d)\.\D*$", "", name) for name in self.attention]

    @property
    def narrowest_window(self) -> float:
        return min((rule.window or math.inf for rule in self.rules), default=math.inf)

    def cache_bytes(self, dtype: torch.dtype) -> int:
        """Of one token's keys and values."""
        return 2 * len(self.attention) * self.key_heads * self.head_size * dtype.itemsize


def _lazy_mask(*, mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
    """A mask that remembers its rule, which can then be asked about any position."""
    mask: Any = torch.zeros(1, 1, _TOKENS, _TOKENS)
    mask.sees = mask_function
    return mask


def _record(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **given: Any
) -> Any:
    mask = rest[0] if rest else given.pop("attention_mask", None)
    if "traced_calls" not in given:
        raise Unsupported("its layers do not pass a forward's arguments on to their attention")
    given["traced_calls"].append((layer, query.shape, key.shape, value.shape, mask, given))
    return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(_TRACE, _record)
AttentionMaskInterface.register(_TRACE, _lazy_mask)


@contextmanager
def attending_by(model: Any, implementation: str) -> Iterator[None]:
    before, model.config._attn_implementation = model.config._attn_implementation, implementation
    try:
        yield
    finally:
        model.config._attn_implementation = before


@torch.no_grad()
def trace(model: Any, context: int) -> Architecture:
    """Raises `Unsupported` for a model that the description cannot hold."""
    calls: list[Any] = []
    names = {module: name for name, module in model.named_modules()}
    with attending_by(model, _TRACE):
        logits = logit_rule(model, traced_calls=calls)
    if not calls:
        raise Unsupported("its attention does not go through transformers' AttentionInterface")
    if [getattr(call[0], "layer_idx", None) for call in calls] != list(range(len(calls))):
        raise Unsupported("its layers do not each attend exactly once")
    shapes = {(query[1], key[1], key[3], value[1], value[3]) for _, query, key, value, *_ in calls}
    heads, key_heads, size, *of_values = shapes.pop()
    if shapes or of_values != [key_heads, size]:
        raise Unsupported("its keys and values are not of one shape in every layer")

    window_of, rules = cache(_window), {}
    for module, *_, mask, given in calls:
        extra = [name for name, x in given.items() if torch.is_tensor(x) and name not in _PASSED_ON]
        if extra:
            raise Unsupported(f"its attention takes {extra[0]}, such as sinks or a position bias")
        if not hasattr(mask, "sees"):
            raise Unsupported("it makes its own attention mask")
        scale, window = float(given.get("scaling") or size**-0.5), window_of(mask.sees, context)
        rules[names[module]] = AttentionRule(scale, window, given.get("softcap"))
    return Architecture(rules, heads, key_heads, size, logits)


@torch.no_grad()
def logit_rule(model: Any, **arguments: Any) -> LogitRule:
    """Put known numbers in the place of the head's output, and see what the model makes of them."""

    def known(head: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        numbers = torch.full_like(output, _HUGE, dtype=torch.float64)
        numbers[..., 0] = _SMALL
        return numbers

    token_ids = torch.ones(1, _TOKENS, dtype=torch.int64, device=model.device)
    with model.get_output_embeddings().register_forward_hook(known):
        logits = model(input_ids=token_ids, use_cache=False, **arguments).logits
    small, huge = logits[0, -1, :2].tolist()
    scale = float(np.float32(small / _SMALL))
    return LogitRule(scale, None if huge > scale * _HUGE / 2 else huge)


def _window(sees: Callable[..., Tensor], context: int) -> int | None:
    """How many tokens the context's last one sees, or None if it sees them all."""
    keys, zero = torch.arange(context), torch.tensor(0)

    def seen_by(query: int) -> Tensor:
        return sees(zero, zero, torch.tensor(query), keys).flatten()

    window = int(seen_by(context - 1).sum())
    for query in (0, context // 2, context - 2, context - 1):
        if not seen_by(query).equal((keys <= query) & (keys > query - window)):
            raise Unsupported("its attention is neither causal nor a sliding window")
    return None if window == context else window
