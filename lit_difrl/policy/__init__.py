"""A transformers model used as a block-diffusion model: loading, running and saving it."""

from lit_difrl.policy.config import Drafter, Lora, PolicyConfig
from lit_difrl.policy.inspection import ModelInfo, inspect_model
from lit_difrl.policy.loading import load_policy
from lit_difrl.policy.model import Policy
from lit_difrl.policy.saving import save_policy
from lit_difrl.policy.tokens import require_same_tokenizer

__all__ = [
    "Drafter",
    "Lora",
    "ModelInfo",
    "Policy",
    "PolicyConfig",
    "inspect_model",
    "load_policy",
    "require_same_tokenizer",
    "save_policy",
]
