"""The folder layout that SDAR's serving engines read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lit_difrl.errors import require
from lit_difrl.policy.model import Policy

# The engines bring their own layers, but read the config through AutoConfig, which needs a class.
FILES = {
    "configuration_sdar.py": (
        "from transformers import Qwen3Config\n\n\n"
        "class SDARConfig(Qwen3Config):\n"
        '    model_type = "sdar"\n'
    )
}


def require_exportable(policy: Policy) -> None:
    config = policy.model.config
    require(
        "The sdar format cannot hold this model, so use the default format",
        (config.model_type == "qwen3", f"it needs Qwen3's layers, not {config.model_type}'s"),
        (not policy.shift, "it needs a model trained with shift: false"),
        (config.rope_parameters["rope_type"] == "default", "it has no scaled rope"),
        (
            policy.tokenizer.mask_token_id == policy.mask_id,
            "it needs a mask token that is a special token of the tokenizer",
        ),
    )


def tensors(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """In bf16, which their attention kernels need, and with a head of its own, as SDAR has."""
    weights = {name: weight.to(torch.bfloat16) for name, weight in weights.items()}
    if "lm_head.weight" not in weights:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    return weights


def config_entries(policy: Policy) -> dict[str, Any]:
    return {
        "model_type": "sdar",
        "architectures": ["SDARForCausalLM"],
        "auto_map": {"AutoConfig": "configuration_sdar.SDARConfig"},
        "block_size": policy.block_size,
        "fuse_cross_entropy": False,  # SDAR's modelling code reads it, and has no default
        "tie_word_embeddings": False,
    }
