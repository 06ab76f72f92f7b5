"""The whole model in two calls of the C kernels, from a packed copy of its fp32 weights.

A round has so few rows that transformers' many small operations, and a library's rearranging of
each weight for each product, would take longer than reading the weights does.
"""

from __future__ import annotations

import ctypes
from contextlib import suppress
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from lit_difrl.policy import Policy
from lit_difrl.policy.attention import AttentionRule
from lit_difrl.policy.config import PROJECTIONS
from lit_difrl.policy.drafter import DraftingLinear
from lit_difrl.sampling.cache import PagedCache
from lit_difrl.sampling.guessing import CANDIDATES, Candidates
from lit_difrl.sampling.kernels import cpu
from lit_difrl.sampling.kernels.cpu import address, members

# The packed copy may take this share of the free memory.
MEMORY_SHARE = 0.5
LAYERS = ("llama", "mistral", "qwen2", "qwen3")


class _Matrix(ctypes.Structure):
    _fields_ = (
        *members(ctypes.c_void_p, "panels bias"),
        *members(ctypes.c_int64, "outputs inputs in_bf16"),
    )


class _Projection(ctypes.Structure):
    _fields_ = members(_Matrix, "weight down up")


class _Layer(ctypes.Structure):
    _fields_ = (("norms", ctypes.c_void_p * 4), ("rule", cpu.Rule))


class _Rows(ctypes.Structure):
    _fields_ = (
        *members(ctypes.c_void_p, "hidden one two three four low_rank cos sin cells depths"),
        ("epsilon", ctypes.c_float),
    )


class _Markov(ctypes.Structure):
    _fields_ = (*members(_Matrix, "inner outer"), *members(ctypes.c_void_p, "embeddings head"))


def _is_stock(part: nn.Module) -> bool:
    kind = type(part)
    known = kind in (nn.Linear, DraftingLinear, nn.ModuleList, nn.Embedding, SiLUActivation)
    known = known or kind.__module__.startswith("transformers.models.")
    return known and not ("forward" in vars(part) or part._forward_hooks or part._forward_pre_hooks)


def fingerprint(policy: Policy) -> tuple[list[Any], list[Any]]:
    """The first changes when a weight is moved or replaced, or a module gains a hook. The second
    changes when a weight is written to, which only a packed copy minds."""
    weights = [weight.detach() for weight in policy.parameters()]
    places = [*(x.data_ptr() for x in weights), _is_unaltered(policy)]
    # A write through `.data` leaves the version as it was.
    values = [
        (x.is_inference() or x._version, x.flatten()[:8].tolist()) for x in weights if x.is_cpu
    ]
    return places, values


def _is_unaltered(policy: Policy) -> bool:
    return all(map(_is_stock, policy.model.base_model.modules()))


def can_fuse(policy: Policy) -> bool:
    """Whether the model is as transformers made it, and this machine can run the kernels on it."""
    size, needed = policy.architecture.head_size, sum(x.nbytes for x in policy.parameters())
    suits = (
        (policy.device.type, policy.dtype) == ("cpu", torch.float32)
        and policy.model.config.model_type in LAYERS
        and size % cpu.UNROLL == 0
        and _is_unaltered(policy)
        and needed <= MEMORY_SHARE * psutil.virtual_memory().available
    )
    with suppress(RuntimeError):  # the attention kernel's check says why nothing compiles
        return suits and bool(cpu.library(size).is_threaded())
    return False


def _parts(layer: Any) -> dict[str, Any]:
    return dict(layer.self_attn.named_children()) | dict(layer.mlp.named_children())


def _layer(layer: Any, rule: AttentionRule) -> _Layer:
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    norms += map(_parts(layer).get, ("q_norm", "k_norm"))
    weights = tuple(address(norm and norm.weight) for norm in norms)
    return _Layer(weights, cpu.Rule(rule.window or 0, rule.scale, rule.cap or 0))


def _rounded(weight: Tensor) -> Tensor:
    """Rounding a drafter changes no response, and halves what is read of it."""
    return weight.bfloat16().float()


class FusedModel:
    """What a policy of one of the `LAYERS` computes, while its weights stand."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.backbone, config = policy, policy.model.model, policy.model.config
        self.head_size = policy.architecture.head_size
        self.heads, self.epsilon = config.num_attention_heads, config.rms_norm_eps
        self.widest = max(config.hidden_size, config.intermediate_size, self.heads * self.head_size)
        self.rank = policy.drafter.config.rank if policy.drafter else 0
        self.panels: list[Tensor] = []
        layers = list(map(_layer, policy.layers, policy.architecture.rules))
        self.layers = (_Layer * len(layers))(*layers)
        projections = [
            self._projection(_parts(x)[name]) for x in policy.layers for name in PROJECTIONS
        ]
        self.projections = (_Projection * len(projections))(*projections)
        head = policy.head.weight.detach().clone()
        # The mask's logit is never used, and its new row alone would keep a head from fitting bf16.
        head[policy.mask_id : policy.mask_id + 1] = 0
        self.head = self._pack(head)
        self.free_rows = self._call("tile_rows") * (1 if self.head.in_bf16 else 2)
        """So many rows take about as long to multiply as the weights take to arrive."""
        self.markov = _Markov()
        if policy.drafter and policy.drafter.config.markov_width:
            linears = policy.model.draft_markov.inner, policy.model.draft_markov.outer
            tables = self.backbone.embed_tokens.weight, policy.head.weight
            packed = (self._pack(_rounded(x.weight), x.bias) for x in linears)
            self.markov = _Markov(*packed, *map(address, tables))

    def body(
        self,
        cache: PagedCache,
        token_ids: Tensor,
        cells: Tensor,
        reading: list[Tensor],
        depths: Tensor | None,
    ) -> Tensor:
        """What the policy gives under `PagedAttention`."""
        hidden, positions = self.policy.embed(token_ids, depths), reading[-1]
        cos, sin = (x.contiguous() for x in self.backbone.rotary_emb(hidden, positions[None]))
        if cos.shape[-1] != self.head_size:
            raise ValueError(f"the rotary embedding must cover all {self.head_size} dimensions")
        scratch = hidden.new_empty(4, len(hidden), self.widest)
        low_rank = hidden.new_empty(3, len(hidden), self.rank)
        tensors = hidden, *scratch, low_rank, cos, sin, cells, depths
        rows = _Rows(*map(address, tensors), self.epsilon)
        keys, values = cache.layers[0]
        paged = cpu.Paged.of(keys, values, *reading, heads=self.heads, rule=cpu.Rule())
        model = self.layers, self.projections, len(self.layers), self.backbone.norm.weight
        self._call("forward", *model, rows, paged, keys.nbytes)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits = hidden.new_empty(len(hidden), self.head.outputs)
        self._call("product", logits, hidden.contiguous(), len(hidden), self.head)
        return logits

    def score_candidates(self, logits: Tensor, drawn: list[int]) -> Candidates:
        """What `guessing.score_candidates` gives."""
        (rows, vocabulary), inner = logits.shape, self.markov.inner
        ids = torch.empty(rows, CANDIDATES, dtype=torch.int64)
        chances = logits.new_zeros(rows, 1 + CANDIDATES, CANDIDATES)
        scratch = logits.new_empty(CANDIDATES, inner.inputs + inner.outputs)
        given = logits, torch.tensor(drawn), rows, vocabulary, self.markov, scratch
        self._call("score_candidates", ids, chances, *given)
        return ids.numpy(), chances.numpy()[:, : None if inner.panels else 1]

    def _projection(self, linear: Any) -> _Projection:
        weight = self._pack(linear.weight, linear.bias)
        if not isinstance(linear, DraftingLinear):
            return _Projection(weight)
        pair = linear.draft_down, linear.draft_up * linear.scale
        return _Projection(weight, *(self._pack(_rounded(x)) for x in pair))

    def _pack(self, weight: Tensor, bias: Tensor | None = None) -> _Matrix:
        weight, (outputs, inputs) = weight.detach().contiguous(), weight.shape
        in_bf16, panel = (
            self._call("fits_bf16", weight, outputs, inputs),
            self._call("panel_outputs"),
        )
        panels = weight.new_empty(-(-outputs // panel) * panel * inputs >> in_bf16)
        self._call("pack", panels, weight, outputs, inputs, in_bf16)
        self.panels.append(panels)
        return _Matrix(address(panels), address(bias), outputs, inputs, in_bf16)

    def _call(self, name: str, *arguments: Any) -> int:
        return cpu.call(self.head_size, name, *arguments)
