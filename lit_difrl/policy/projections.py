"""The layers that adapters go on, under the names that `targets` knows them by."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from lit_difrl.errors import require
from lit_difrl.policy.config import PROJECTIONS

_QKV = ("q_proj", "k_proj", "v_proj")
_STANDS_FOR = {name: (name,) for name in PROJECTIONS} | {
    "qkv_proj": _QKV,
    "gate_up_proj": ("gate_proj", "up_proj"),
    "attn.c_attn": _QKV,
    "attn.c_proj": ("o_proj",),
    "mlp.c_fc": ("up_proj",),
    "mlp.c_proj": ("down_proj",),
}
_ROUTERS = ("gate", "router", "shared_expert_gate")


def projections(model: Any, targets: Collection[str]) -> dict[str, nn.Module]:
    """By name. One that joins several answers to each, and an unknown one only to all seven."""

    def wanted(name: str) -> bool:
        for ending, roles in _STANDS_FOR.items():
            if name.endswith(f".{ending}"):
                return any(role in targets for role in roles)
        return set(targets) == set(PROJECTIONS) and not set(name.split(".")) & set(_ROUTERS)

    found = {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, Conv1D) and in_a_layer(name) and wanted(name)
    }
    require("targets", (bool(found), f"this model's layers have none of {', '.join(targets)}"))
    return found


def in_a_layer(name: str) -> bool:
    return any(part.isdigit() for part in name.split("."))


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2 keeps its weights as [inputs, outputs]."""
    return isinstance(layer, Conv1D)


def embedding_scale(model: Any) -> float:
    """What the embedding layer multiplies its table's rows by, as Gemma's does."""
    return float(getattr(model.get_input_embeddings(), "embed_scale", 1.0))
