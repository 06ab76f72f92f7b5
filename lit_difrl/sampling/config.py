"""How to decode, and with what resources."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from lit_difrl.bounds import Bounds, Count, Limit, Margin, Positive, PositiveShare, Share
from lit_difrl.errors import require, require_types

Unmasking = Literal["static", "dynamic", "sequential", "entropy"]
DraftSource = Literal["none", "model", "lookup", "both"]
MOST_DRAFT_ROWS = 64  # who sees whom is the bits of one integer


@dataclass
class Decoding:
    """How a response is sampled."""

    max_new_tokens: Limit = 256
    """The longest response, in tokens."""
    temperature: Annotated[float, Bounds(0, 1e6)] = 1.0
    """0 is greedy."""
    unmasking: Unmasking = "dynamic"
    """What a round reveals beyond its quota of most confident tokens: nothing (static), or all
    above `threshold` (dynamic). sequential takes the quota from the left; entropy takes the
    lowest entropies while they sum to less than `entropy_bound`."""
    threshold: Share = 0.9
    """The confidence above which dynamic unmasking reveals a token."""
    entropy_bound: Margin = 0.5
    """The entropy, in nats, that entropy unmasking may reveal in one round."""
    steps_per_block: Count | None = None
    """The most rounds that a block takes. null: the block size."""
    top_k: Limit | None = None
    """Draw only from the k likeliest tokens."""
    top_p: PositiveShare = 1.0
    """Draw only from the likeliest tokens that hold this much probability."""
    stop: list[str] = field(default_factory=list)
    """Strings that end a response, beside the model's stop tokens."""
    block_size: Count | None = None
    """Decode with this block size. null: the model's."""
    draft: DraftSource | None = None
    """Where an autoregressive model's guesses at its next tokens come from: its drafter (model),
    or earlier matches in the text (lookup). They change the speed, not the response.
    null: both for a model with a drafter, else none."""
    draft_rows: Annotated[int, Bounds(1, MOST_DRAFT_ROWS)] | None = None
    """The most rows that a response may take in one forward, whatever the batch.
    null: its share of the engine's `draft_rows`."""

    def check(self, name: str, block_size: int, context: int | None = None) -> None:
        """Refuse settings that cannot work with a model of this block size and context."""
        require_types(name, Decoding, vars(self))
        size = block_size if self.block_size is None else self.block_size
        steps = self.steps_per_block
        require(
            name,
            (
                context is None or self.max_new_tokens < context,
                f"max_new_tokens ({self.max_new_tokens}) leaves no room for a prompt in the "
                f"model's context of {context} tokens",
            ),
            (
                context is None or size <= context,
                f"block_size ({size}) is beyond the model's context of {context} tokens",
            ),
            (
                steps is None or steps <= size,
                f"steps_per_block ({steps}) must be between 1 and the block size ({size})",
            ),
            (all(self.stop), "a stop string cannot be empty"),
        )

    def check_draft(self, name: str, causal: bool, has_drafter: bool) -> None:
        """Refuse drafting that the model cannot do. `causal`: blocks of one, with a shift."""
        require(
            name,
            (
                causal or self.draft in (None, "none"),
                f"draft: {self.draft} speeds up autoregressive decoding, and this model is decoded "
                "by block diffusion. Set draft to none; or, if the model is autoregressive, decode "
                "it with block_size 1 and shift",
            ),
            (
                has_drafter or not causal or self.draft not in ("model", "both"),
                f"draft: {self.draft} needs a drafter, and this model has none. Train one with "
                "`lit-difrl fit --config speedup`, or set draft to lookup",
            ),
            (
                causal or not has_drafter,
                "a model with a drafter is autoregressive, so block_size must be 1 or null",
            ),
        )

    def drafts_from(self, has_drafter: bool) -> DraftSource:
        return self.draft or ("both" if has_drafter else "none")


@dataclass
class EngineConfig:
    """The sampler's resources on each rank. They change speed and memory, not the samples."""

    max_active: Limit = 256
    """The most sequences decoded at once."""
    cache_gb: Positive | None = None
    """The KV cache's budget. null: half of the device's free memory."""
    prefill_tokens: Limit = 4096
    """The most prompt tokens read in one forward."""
    cuda_graphs: bool = True
    """On a GPU, compile the decode step and capture it in CUDA graphs."""
    draft_rows: Limit | None = None
    """The rows in one forward that the active sequences share for drafting, so that a large batch
    drafts nothing. null: as many as cost the device little more than one."""
    resident_gb: Margin | None = None
    """In training, keep the sampling copy, the cache and its graphs from one rollout to the next
    if they take at most this. null: a quarter of a GPU's memory, and 0 on a CPU."""
    fallback: Literal["warn", "error"] = "warn"
    """What happens when a fast path fails: a warning and the plain path, or an error."""

    def __post_init__(self) -> None:
        require_types("engine", EngineConfig, vars(self))
