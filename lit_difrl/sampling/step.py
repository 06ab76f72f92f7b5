"""The device's part of a round: two functions of tensors alone, with no host synchronisation.

Shapes: N blocks of B tokens, R masked positions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_difrl.policy import Policy
from lit_difrl.policy.fast_path import FastPath
from lit_difrl.policy.vocabulary import chunk_rows
from lit_difrl.sampling.cache import PagedCache
from lit_difrl.sampling.config import Decoding
from lit_difrl.sampling.graphs import CudaGraphs
from lit_difrl.sampling.paged_attention import PagedAttention
from lit_difrl.sampling.products import Products, forwards_replaced
from lit_difrl.sampling.unmasking import choose, draw

COMPILE = FastPath("compiling the decode step")
CAPTURE = FastPath("capturing the decode step in a CUDA graph")


class Step:
    """The model's body and its head, as they run for one rollout."""

    def __init__(self, policy: Policy, decoding: Decoding, cache: PagedCache, slots: int) -> None:
        self.policy, self.decoding, self.cache = policy, decoding, cache
        self.last_hidden = torch.zeros(
            slots + 1, policy.hidden_size, dtype=policy.dtype, device=policy.device
        )
        """Of each slot's last finished token, for `shift`. The extra row takes unwanted writes."""
        self.products = Products(policy.model.model, policy.head, decoding.max_new_tokens)

    def run(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Call `body` or `head` with inputs that may be on the host."""
        with self.products.quicker():
            return function(*(x.to(self.cache.device) for x in inputs))

    def body(
        self,
        token_ids: Tensor,
        positions: Tensor,
        cells: Tensor,
        slots: Tensor,
        closing: Tensor,
        *reading: Tensor,
    ) -> Tensor:
        """[N * B, hidden]: the hidden state that predicts each position.

        Args:
            token_ids, positions, cells: [N, B].
            slots: [N], the slot of each block.
            closing: [N], the same for a finished block, and the extra row for any other.
            reading: What each block reads of the cache, as `PagedAttention` takes them.
        """
        attention = PagedAttention(self.cache, cells, *reading)
        hidden = self.policy(token_ids.flatten(), positions.flatten(), attention)
        if not self.policy.shift:
            return hidden
        blocks = hidden.unflatten(0, token_ids.shape)
        self.last_hidden.index_copy_(0, closing, blocks[:, -1])
        return torch.cat([self.last_hidden[slots, None], blocks[:, :-1]], dim=1).flatten(0, 1)

    def head(
        self, predictors: Tensor, rows: Tensor, uniforms: Tensor, masked: Tensor, quota: Tensor
    ) -> Tensor:
        """[3, N, B]: candidates, log-probabilities and what to reveal, as one copy to the host."""
        chunks = -(-rows.shape[0] // chunk_rows(self.policy.head.weight))
        drawn = [
            draw(self.products.logits(hidden, self.policy.mask_id), uniform, self.decoding)
            for hidden, uniform in zip(
                predictors[rows].chunk(chunks), uniforms.chunk(chunks), strict=True
            )
        ]
        row_of = (masked.flatten().cumsum(0) - 1).clamp(min=0).view_as(masked)
        candidates, logprobs, certainty = (torch.cat(x)[row_of] for x in zip(*drawn, strict=True))
        reveal = choose(certainty, masked, quota, self.decoding)
        return torch.stack([candidates.float(), logprobs, reveal.float()])


def _layer(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor, attention: Any) -> Tensor:
    forward = type(layer).forward
    return forward(layer, hidden, position_embeddings=(cos, sin), block_attention=attention)


@cache
def _compiled_layer() -> Callable[..., Tensor]:
    return torch.compile(_layer, fullgraph=True)


def _run_compiled(
    layer: nn.Module,
    index: int,
    hidden: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    block_attention: PagedAttention,
    **_: Any,
) -> Tensor:
    attention = block_attention.layers[index]
    for tensor in (hidden, *position_embeddings, attention.tables):
        torch._dynamo.maybe_mark_dynamic(tensor, 1)
    for tensor in vars(attention).values():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    inputs = layer, hidden, *position_embeddings, attention
    return COMPILE.run(lambda: _compiled_layer()(*inputs), lambda: _layer(*inputs))


class CompiledStep(Step):
    """One layer is compiled, and serves every layer, batch size, cache size and rollout.

    The head is not: it is a small part of the time, and it alone reads the decoding, whose
    numbers a schedule may change at every step.
    """

    def body(self, *inputs: Tensor) -> Tensor:  # type: ignore[override]
        layers = enumerate(self.policy.model.model.layers)
        with forwards_replaced({x: partial(_run_compiled, x, index) for index, x in layers}):
            return super().body(*inputs)


class CapturedStep(CompiledStep):
    """Body and head are replayed from CUDA graphs."""

    def __init__(self, policy: Policy, decoding: Decoding, cache: PagedCache, slots: int) -> None:
        super().__init__(policy, decoding, cache, slots)
        self.graphs = CudaGraphs(cache.device)

    def run(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        return CAPTURE.run(
            lambda: self.graphs.run(function, inputs), lambda: Step.run(self, function, inputs)
        )
