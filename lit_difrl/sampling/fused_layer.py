"""A decoder layer in few operations, for a CPU's rounds.

A round has so few tokens that a stock layer's many small operations take a third of its time.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation

from lit_difrl.sampling.kernels import KERNEL, cpu
from lit_difrl.sampling.packed import packed_product
from lit_difrl.sampling.paged_attention import PagedAttention


def _is_stock(part: nn.Module) -> bool:
    kind = type(part)
    known = kind in (nn.Linear, SiLUActivation) or kind.__module__.startswith(
        "transformers.models."
    )
    return known and not ("forward" in vars(part) or part._forward_hooks or part._forward_pre_hooks)


def can_fuse(layer: Any) -> bool:
    """Whether the layer is as transformers made it, and this machine builds the kernels."""
    if not all(map(_is_stock, layer.modules())):
        return False
    size = layer.self_attn.head_dim
    return size % cpu.UNROLL == 0 and KERNEL.run(lambda: bool(cpu.library(size)), lambda: False)


class FusedLayer:
    """What a layer of Qwen3, Qwen2 or Llama computes, from a packed copy of its fp32 weights."""

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.index, self.scale = attention.layer_idx, attention.scaling
        self.head_size, self.epsilon = attention.head_dim, attention.config.rms_norm_eps
        self.qkv = packed_product([attention.q_proj, attention.k_proj, attention.v_proj])
        self.gate_up = packed_product([mlp.gate_proj, mlp.up_proj])
        self.out, self.down = packed_product([attention.o_proj]), packed_product([mlp.down_proj])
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
