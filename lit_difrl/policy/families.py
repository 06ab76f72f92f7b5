"""What each `model_type` implies, and how the published ones differ from transformers' models.

An autoregressive family needs no row: `probe` decides whether it can be a student.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lit_difrl.errors import require

ConfigJson = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """What a `model_type` implies, where the checkpoint itself does not say."""

    architecture: str
    """The transformers model that computes the same."""
    autoregressive: bool = False
    block_size: int | None = 4
    """None: its models differ."""
    shift: bool = False
    mask_id: int | None = None
    full_attention: bool = False
    translate: Callable[[ConfigJson], ConfigJson] = dict
    """From its config to the architecture's."""
    renamed: tuple[tuple[str, str], ...] = ()
    """Parts of its tensors' names, each with the architecture's, replaced in this order."""
    joined_qkv: str | None = None
    """Its name for a projection that gives queries, keys and values together."""
    unused: tuple[str, ...] = ()
    """How the names of the tensors that are no part of the language model begin."""
    tokenizer_type: str | None = None
    """The transformers tokenizer that stands in for one that is remote code."""
    keeps_layout: bool = False
    """Whether it is saved as it was published, for its authors' code."""


def _require_as_published(title: str, written: ConfigJson, expected: Mapping[str, Any]) -> None:
    require(
        f"Of this family, only models with the layers of {title} are supported",
        *(
            ((written.get(key) or False) == value, f"{key} must be {str(value).lower()}")
            for key, value in expected.items()
        ),
    )


def _some(written: ConfigJson, names: str) -> ConfigJson:
    return {name: written[name] for name in names.split() if name in written}


_TOKEN_IDS = "bos_token_id eos_token_id pad_token_id"


def _llada(written: ConfigJson) -> ConfigJson:
    layers = {"block_type": "llama", "activation_type": "silu", "layer_norm_type": "rms"}
    absent = "alibi include_bias include_qkv_bias attention_layer_norm input_emb_norm scale_logits"
    expected = layers | {"rope": True} | dict.fromkeys(absent.split(), False)
    _require_as_published("LLaDA-8B", written, expected)
    width, heads = written["d_model"], written["n_heads"]
    return _some(written, f"{_TOKEN_IDS} rope_theta quantization_config") | {
        "hidden_size": width,
        "intermediate_size": written.get("mlp_hidden_size") or written["mlp_ratio"] * width,
        "num_hidden_layers": written["n_layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": written.get("n_kv_heads")
        or (1 if written.get("multi_query_attention") else heads),
        "vocab_size": written.get("embedding_size") or written["vocab_size"],
        "max_position_embeddings": written["max_sequence_length"],
        "rms_norm_eps": written.get("rms_norm_eps", 1e-5),
        "tie_word_embeddings": written["weight_tying"],
    }


def _llada2(written: ConfigJson) -> ConfigJson:
    absent = "use_bias use_qkv_bias norm_head use_sliding_window"
    _require_as_published("LLaDA2.0", written, dict.fromkeys(absent.split(), False))
    same = (
        f"{_TOKEN_IDS} vocab_size hidden_size intermediate_size moe_intermediate_size hidden_act "
        "num_hidden_layers num_attention_heads num_key_value_heads max_position_embeddings "
        "rms_norm_eps tie_word_embeddings rope_theta rope_scaling rope_parameters n_group "
        "topk_group partial_rotary_factor num_experts_per_tok use_qk_norm routed_scaling_factor "
        "first_k_dense_replace quantization_config"
    )
    defaults = {"use_qk_norm": True, "routed_scaling_factor": 2.5, "first_k_dense_replace": 0}
    defaults |= {"n_group": 8, "topk_group": 4}
    heads = written["num_attention_heads"]
    return (defaults | _some(written, same)) | {
        "head_dim": written.get("head_dim") or written["hidden_size"] // heads,
        "n_routed_experts": written["num_experts"],
        "n_shared_experts": written["num_shared_experts"],
        "norm_topk_prob": written["num_experts_per_tok"] > 1,
    }


def _dream(written: ConfigJson) -> ConfigJson:
    _require_as_published("Dream-7B", written, {"use_sliding_window": False})
    return written


def _text_part(written: ConfigJson) -> ConfigJson:
    settings = _some(written, f"{_TOKEN_IDS} quantization_config") | written["text_config"]
    return {key: value for key, value in settings.items() if key != "model_type"}


_LLADA_NAMES = (
    ("model.transformer.wte.", "model.embed_tokens."),
    ("model.transformer.ln_f.", "model.norm."),
    ("model.transformer.ff_out.", "lm_head."),
    ("model.transformer.blocks.", "model.layers."),
    (".attn_norm.", ".input_layernorm."),
    (".ff_norm.", ".post_attention_layernorm."),
    *((f".{x}_proj.", f".self_attn.{x}_proj.") for x in "qkv"),
    (".attn_out.", ".self_attn.o_proj."),
    (".ff_proj.", ".mlp.gate_proj."),
    (".up_proj.", ".mlp.up_proj."),
    (".ff_out.", ".mlp.down_proj."),
)
_LLADA2_NAMES = (
    (".word_embeddings.", ".embed_tokens."),
    (".attention.", ".self_attn."),
    (".dense.", ".o_proj."),
    (".query_layernorm.", ".q_norm."),
    (".key_layernorm.", ".k_norm."),
    (".expert_bias", ".e_score_correction_bias"),
)
_GEMMA3_NAMES = (
    ("model.language_model.", "model."),
    ("language_model.", ""),
)
_GEMMA3_VISION = ("vision_tower.", "multi_modal_projector.")

FAMILIES = {
    "gemma3": Family(
        "gemma3_text",
        autoregressive=True,
        translate=_text_part,
        renamed=_GEMMA3_NAMES,
        unused=(*_GEMMA3_VISION, *(f"model.{name}" for name in _GEMMA3_VISION)),
    ),
    "sdar": Family("qwen3", mask_id=151669),
    "sdar_moe": Family("qwen3_moe", mask_id=151669, keeps_layout=True),
    "a2d-qwen3": Family("qwen3", block_size=None, mask_id=151669),
    "Fast_dLLM_Qwen": Family("qwen2", block_size=32, shift=True, mask_id=151665),
    "llada2_moe": Family(
        "glm4_moe",
        block_size=32,
        mask_id=156895,
        translate=_llada2,
        renamed=_LLADA2_NAMES,
        joined_qkv="query_key_value",
        keeps_layout=True,
    ),
    "llada": Family(
        "llama",
        block_size=32,
        mask_id=126336,
        full_attention=True,
        translate=_llada,
        renamed=_LLADA_NAMES,
        keeps_layout=True,
    ),
    "Dream": Family(
        "qwen2",
        block_size=32,
        shift=True,
        mask_id=151666,
        full_attention=True,
        translate=_dream,
        tokenizer_type="qwen2",
        keeps_layout=True,
    ),
}
