"""The settings of `model.policy`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from lit_difrl.bounds import Bounds, Count, PositiveWeight
from lit_difrl.errors import require, require_types
from lit_difrl.policy.in_memory import store_model

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
FROM_MODEL = "give a model in memory as PolicyConfig.from_model(model, tokenizer)"


@dataclass
class Lora:
    """Low-rank adapters, which train with the mask token's embedding while the rest is frozen."""

    rank: Count = 16
    """The rank of each adapter."""
    alpha: PositiveWeight = 32.0
    """An adapter's output is scaled by alpha / rank."""
    targets: list[str] = field(default_factory=lambda: list(PROJECTIONS))
    """The projections to adapt in every layer."""

    def __post_init__(self) -> None:
        require_types(type(self).__name__.lower(), type(self), vars(self))
        require(
            type(self).__name__.lower(),
            (
                bool(self.targets) and set(self.targets) <= set(PROJECTIONS),
                f"targets must be some of {', '.join(PROJECTIONS)}, not {self.targets}",
            ),
        )


@dataclass
class Drafter(Lora):
    """Low-rank adapters that guess ahead of the model, which stays frozen and checks each guess."""

    tokens: Annotated[int, Bounds(1, 32)] = 3
    """The most tokens that it drafts at once."""
    noise: Literal["mask", "uniform"] = "mask"
    """Its input: learned vectors that see each other (mask), or random tokens, read causally."""
    markov_width: Annotated[int, Bounds(0, 2**16)] = 0
    """The width of a head that corrects each guess by the token before it. 0: no such head."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            "drafter",
            (
                self.bidirectional or not self.markov_width,
                "noise: uniform is a layout with no Markov head, so set markov_width to 0",
            ),
        )

    @property
    def bidirectional(self) -> bool:
        return self.noise == "mask"


@dataclass
class PolicyConfig:
    """The model to start from, and how it is used as a block-diffusion model."""

    name: str
    """A Hugging Face Hub id, or a folder."""
    block_size: Count | None = None
    """Tokens in a block. null: the checkpoint's, or 4 for an autoregressive model."""
    shift: bool | None = None
    """Predict a token from the position before it. null: the checkpoint's, or else false."""
    revision: str | None = None
    """The Hub branch, tag or commit."""
    gradient_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass, to save memory."""
    lora: Lora | None = None
    """Train low-rank adapters instead of every weight."""
    chat_template: str | None = None
    """A Jinja chat template that replaces the tokenizer's, and is saved with the model."""
    mask_token_id: Annotated[int, Bounds(0, 2**31)] | None = None
    """The mask token, for a checkpoint that names none. null: add a new token."""
    drafter: Drafter | None = None
    """Train a drafter, and leave the model as it is. null: that of `name`, if it is a drafter."""

    def __post_init__(self) -> None:
        require("policy", (not hasattr(self.name, "save_pretrained"), FROM_MODEL))
        require_types("policy", PolicyConfig, vars(self))
        require("policy", (bool(self.name), "name must be a Hub id or a folder"))

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any, **settings: Any) -> PolicyConfig:
        """Start from a copy of a transformers model. `settings` are the other fields."""
        return cls(str(store_model(model, tokenizer)), **settings)
