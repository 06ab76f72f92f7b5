"""Tells what a checkpoint is from its config alone, and refuses those that cannot be served."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from lit_difrl.errors import UserError, require
from lit_difrl.policy.config import PolicyConfig
from lit_difrl.policy.drafter_folder import SavedDrafter
from lit_difrl.policy.hub import first_line, quiet, read_config

FORMAT_KEY = "lit_difrl"
"""The entry of config.json that holds a saved model's format version, block size and shift."""
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Family:
    """What a `model_type` implies, where the checkpoint itself does not say."""

    architecture: str
    """The transformers model that has the same tensors and computes the same."""
    autoregressive: bool = False
    block_size: int | None = 4
    """None: its models differ."""
    shift: bool = False
    mask_id: int | None = None


FAMILIES = {
    "qwen3": Family("qwen3", autoregressive=True),
    "qwen2": Family("qwen2", autoregressive=True),
    "llama": Family("llama", autoregressive=True),
    "sdar": Family("qwen3", mask_id=151669),
    "a2d-qwen3": Family("qwen3", block_size=None, mask_id=151669),
    "Fast_dLLM_Qwen": Family("qwen2", block_size=32, shift=True, mask_id=151665),
}
_FULL_ATTENTION_FAMILIES = {"llada": "LLaDA", "dream": "Dream"}
_FIXED_ROPE_TYPES = ("default", "linear", "yarn", "llama3")
# Entries that belong to a checkpoint's remote code, or that ModelInfo carries instead.
_NOT_ARCHITECTURE = (
    *("model_type", "architectures", "auto_map", "attn_implementation", "is_causal"),
    *("block_size", "bd_size", "mask_token_id", FORMAT_KEY),
)


@dataclass(frozen=True)
class ModelInfo:
    """What a checkpoint's config says."""

    name: str
    revision: str | None
    family: Family
    config: PreTrainedConfig
    """The config of the transformers model that runs it."""
    autoregressive: bool
    known_block_size: int | None
    shift: bool
    mask_id: int | None
    """The mask token that the config names, if it names one."""
    drafter: SavedDrafter | None = None
    """For a drafter's folder. All else then describes its source model."""

    @property
    def block_size(self) -> int:
        if self.known_block_size is None:
            raise UserError(
                f"{self.name} does not state its block size: 4 for OPDLM's models, 32 for dllm's. "
                'Add it to its config.json, as in "block_size": 4. For the policy, '
                "--model.policy.block_size also serves, and in `generate` --block_size."
            )
        return self.known_block_size

    def grid(self, config: PolicyConfig) -> tuple[int, bool]:
        """The block size and the shift that `config` gives this model."""
        if not (config.drafter or self.drafter):
            shift = self.shift if config.shift is None else config.shift
            return config.block_size or self.block_size, shift
        require(
            "a drafter leaves its model as it is",
            (
                self.autoregressive,
                f"it speeds up autoregressive decoding, and {self.name} is a block-diffusion model",
            ),
            (
                config.block_size in (None, 1) and config.shift is not False,
                "block_size must be 1 or null, and shift true or null",
            ),
            (not config.lora, "lora must be null"),
            (config.mask_token_id is None, "mask_token_id must be null"),
        )
        if self.drafter and config.drafter not in (None, self.drafter.config):
            raise UserError(
                f"{self.drafter.name} holds {self.drafter.config}, which differs from "
                f"policy.drafter. Set that to null, or start a new drafter from {self.name}."
            )
        return 1, True

    @property
    def context(self) -> int:
        """The most positions that a prompt and its response may take."""
        rope, longest = self.config.rope_parameters, self.config.max_position_embeddings
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            return max(longest, int(rope["factor"] * rope["original_max_position_embeddings"]))
        return longest


def inspect_model(name: str, revision: str | None = None) -> ModelInfo:
    """Read a model's config and none of its weights. Raises `UserError` if it is unsupported."""
    name = os.path.expanduser(name)
    written = read_config(name, revision)
    if not (isinstance(entry := written.get(FORMAT_KEY), dict) and "drafter" in entry):
        return _describe(name, revision, written)
    drafter = SavedDrafter.read(name, revision, entry)
    source = os.path.expanduser(drafter.source), drafter.source_revision
    try:
        return replace(_describe(*source, read_config(*source)), drafter=drafter)
    except UserError as error:
        raise UserError(
            f"The drafter {name} needs its source model. {error} If the model has moved, correct "
            "`source` in the drafter's config.json."
        ) from error


def _describe(name: str, revision: str | None, written: dict[str, Any]) -> ModelInfo:
    family = _family(name, str(written.get("model_type")))
    config = _architecture_config(name, family, written)
    block_size: int | None
    if FORMAT_KEY in written:
        block_size, shift = _saved_settings(name, written[FORMAT_KEY])
        autoregressive = block_size == 1 and shift
    else:
        block_size = _published_block_size(name, family, written)
        shift, autoregressive = family.shift, family.autoregressive
    mask_id = written.get("mask_token_id")
    return ModelInfo(name, revision, family, config, autoregressive, block_size, shift, mask_id)


def _family(name: str, model_type: str) -> Family:
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    problem = f"{name} has model_type {model_type!r}, which is not supported."
    for prefix, title in _FULL_ATTENTION_FAMILIES.items():
        if model_type.lower().startswith(prefix):
            problem = (
                f"{name} is a {title} model, which is not supported: lit-difrl runs only "
                "block-diffusion models with Qwen's or Llama's layers."
            )
    raise UserError(f"{problem} Use a model whose model_type is one of {', '.join(FAMILIES)}.")


def _architecture_config(name: str, family: Family, written: dict[str, Any]) -> PreTrainedConfig:
    settings = {key: value for key, value in written.items() if key not in _NOT_ARCHITECTURE}
    try:
        with quiet():
            config = AutoConfig.for_model(family.architecture, **settings)
    except Exception as error:  # its validators raise many kinds
        raise UserError(f"The config.json of {name} is not valid: {first_line(error)}") from error
    rope_type = config.rope_parameters["rope_type"]
    require(
        f"{name} is not supported",
        (
            not written.get("quantization_config"),
            "its weights are quantised (quantization_config), so use the unquantised model",
        ),
        (
            set(getattr(config, "layer_types", None) or ()) <= {"full_attention"},
            "it has sliding-window layers, but a block attends to every block before it",
        ),
        (
            rope_type in _FIXED_ROPE_TYPES,
            f"its rope_type {rope_type!r} is not one of {', '.join(_FIXED_ROPE_TYPES)}, whose "
            "frequencies do not depend on the sequence's length",
        ),
        (
            rope_type == "default" or config.rope_parameters.get("partial_rotary_factor", 1) == 1,
            "it has a partial_rotary_factor, but its layers rotate the whole of each head",
        ),
    )
    return config


def _published_block_size(name: str, family: Family, written: dict[str, Any]) -> int | None:
    if family.autoregressive:  # its `block_size`, if it has one, is a training sequence's length
        return family.block_size
    stated = written.get("block_size") or written.get("bd_size") or family.block_size
    if stated or os.path.exists(name):  # a folder can be renamed, so its name says nothing
        return stated
    # dllm's models share a model_type with OPDLM's, and only their Hub ids tell them apart.
    return 32 if "diffusion-bd3lm" in name else 4


def _saved_settings(name: str, saved: Any) -> tuple[int, bool]:
    match saved:
        case {"format": int(version)} if version > FORMAT_VERSION:
            raise UserError(
                f"{name} was saved in folder format {version}, and this lit-difrl reads up to "
                f"format {FORMAT_VERSION}. Upgrade lit-difrl."
            )
        case {"format": int(), "block_size": int(block_size), "shift": bool(shift)} if (
            block_size >= 1
        ):
            return block_size, shift
    raise UserError(
        f"The {FORMAT_KEY!r} entry in the config.json of {name} is damaged. It should look like "
        f'{{"format": {FORMAT_VERSION}, "block_size": 4, "shift": false}}.'
    )
