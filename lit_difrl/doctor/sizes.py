"""A model's sizes, from a copy on the meta device: no weight is read."""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from lit_difrl.errors import UserError
from lit_difrl.policy import Lora, inspect_model
from lit_difrl.policy.experts import experts_per_token
from lit_difrl.policy.hub import first_line, quiet
from lit_difrl.policy.projections import in_a_layer, projections
from lit_difrl.sampling import fused


class Sizes:
    """All are counts of numbers, not of bytes."""

    def __init__(self, name: str, revision: str | None = None, lora: Lora | None = None) -> None:
        info = inspect_model(name, revision, as_teacher=True)
        try:
            with torch.device("meta"), quiet():
                model = AutoModelForCausalLM.from_config(copy.deepcopy(info.config))
        except Exception as error:  # a model's own code can raise anything
            cause = first_line(error)
            raise UserError(f"Cannot build {info.name} from its config: {cause}") from error
        config: Any = info.config.get_text_config()
        head = model.get_output_embeddings().weight
        self.head, self.hidden, self.context = head.numel(), head.shape[1], info.context
        self.layers = getattr(config, "num_hidden_layers", 1)
        self.trainable = self.weights = sum(weight.numel() for weight in model.parameters())
        if adapters := lora or (info.drafter.config if info.drafter else None):
            adapted: Any = projections(model, adapters.targets).values()
            self.trainable = adapters.rank * sum(sum(layer.weight.shape) for layer in adapted)
            self.trainable += 2 * self.hidden * getattr(adapters, "markov_width", 0)
            self.weights += self.trainable
        # A layer keeps about what goes into and comes out of its projections.
        matrices = [x for name, x in model.named_parameters() if x.ndim > 1 and in_a_layer(name)]
        chosen = experts_per_token(config) or 1
        self.activations = sum(sum(x.shape[-2:]) * (chosen if x.ndim == 3 else 1) for x in matrices)
        """That one token leaves for the backward pass, over all layers."""
        heads = getattr(config, "num_attention_heads", 1)
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        head_size = getattr(config, "head_dim", None) or self.hidden // heads
        self.cached = 2 * self.layers * key_heads * head_size
        """One token's keys and values, over all layers."""
        self.can_pack = config.model_type in fused.LAYERS
        self.published_in_bf16 = info.config.dtype == torch.bfloat16
