"""A decoder layer in few operations, for a CPU's rounds.

A round has so few tokens that a stock layer's many small operations take a third of its time.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from lit_difrl.sampling.kernels import KERNEL, cpu
from lit_difrl.sampling.packed import packed_product
from lit_difrl.sampling.paged_attention import PagedAttention


def _projections(layer: Any) -> list[list[nn.Linear]]:
    """Grouped by their input."""
    attention, mlp = layer.self_attn, layer.mlp
    return [
        [attention.q_proj, attention.k_proj, attention.v_proj],
        [attention.o_proj],
        [mlp.gate_proj, mlp.up_proj],
        [mlp.down_proj],
    ]


def can_fuse(layer: Any) -> bool:
    """Whether the layer is as transformers made it, and this machine builds the kernels."""
    attention = layer.self_attn
    altered = any(
        "forward" in vars(part) or part._forward_hooks or part._forward_pre_hooks
        for part in layer.modules()
    )
    return (
        not altered
        and all(type(part) is nn.Linear for group in _projections(layer) for part in group)
        and attention.config.hidden_act == "silu"
        and attention.head_dim % cpu.UNROLL == 0
        and KERNEL.run(lambda: bool(cpu.library(attention.head_dim)), lambda: False)
    )


class FusedLayer:
    """What a layer of Qwen3, Qwen2 or Llama computes, from a packed copy of its fp32 weights."""

    def __init__(self, layer: Any) -> None:
        attention = layer.self_attn
        self.index, self.scale = attention.layer_idx, attention.scaling
        self.head_size, self.epsilon = attention.head_dim, attention.config.rms_norm_eps
        self.qkv, self.out, self.gate_up, self.down = map(packed_product, _projections(layer))
        self.norms = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        self.head_norms = (None, None)
        if hasattr(attention, "q_norm"):
            self.head_norms = attention.q_norm.weight, attention.k_norm.weight

    def __call__(
        self,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        block_attention: PagedAttention,
        **_: Any,
    ) -> Tensor:
        paged, hidden = block_attention.layers[self.index], hidden[0]
        pools, cells = (paged.keys, paged.values), (paged.pages, paged.places)
        joined = self.qkv(cpu.norm(hidden, self.norms[0], self.epsilon, self.head_size))
        query = cpu.rotate_and_cache(
            joined, self.head_norms, self.epsilon, position_embeddings, pools, cells
        )
        attended = cpu.attend(query, *pools, paged.tables, paged.ends, paged.order, self.scale)
        hidden = self.out(attended.flatten(1)).add_(hidden)

        joined = self.gate_up(cpu.norm(hidden, self.norms[1], self.epsilon, self.head_size))
        return self.down(cpu.gate(joined, self.head_size)).add_(hidden)[None]
