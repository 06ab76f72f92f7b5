"""LoRA through peft, and the one embedding that trains beside it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lit_difrl.policy.config import Lora
from lit_difrl.policy.projections import embedding_scale, is_transposed, projections

_NAME = "default"
_SEED = 0


class Adapter(nn.Module):
    """Freezes `model` and injects LoRA layers into it. Its own parameter is the mask's embedding.

    That is a vector apart from the frozen table, so that switching the adapter off gives back
    the starting model exactly.
    """

    def __init__(self, model: Any, lora: Lora, mask_id: int) -> None:
        import peft  # slow to import, and most runs do not need it

        super().__init__()
        targets = projections(model, lora.targets)
        self.transposed = any(map(is_transposed, targets.values()))
        settings = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,  # type: ignore[arg-type]
            lora_dropout=0.0,
            target_modules=list(targets),
            fan_in_fan_out=self.transposed,
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(_SEED)
            peft.inject_adapter_in_model(settings, model, adapter_name=_NAME)
        # A plain dict: the model owns these layers, and must be the only one to register them.
        self.layers: dict[str, Any] = {name: model.get_submodule(name) for name in targets}
        self.lora, self.mask_id = lora, mask_id
        table = model.get_input_embeddings()
        self.table_name = next(name for name, layer in model.named_modules() if layer is table)
        self.mask_embedding = nn.Parameter(table.weight[mask_id].detach().clone())
        self.embedding_scale = embedding_scale(model)
        self.enabled = True

    def forward(self, token_ids: Tensor, embeddings: Tensor) -> Tensor:
        # `where` keeps the vector in the graph even with no mask in sight, as DDP and ZeRO need.
        is_mask = (token_ids == self.mask_id)[:, None]
        mask = self.mask_embedding * self.embedding_scale
        return torch.where(is_mask, mask, embeddings) if self.enabled else embeddings

    @contextmanager
    def off(self) -> Iterator[None]:
        was_enabled = self.enabled
        self._switch(False)
        try:
            yield
        finally:
            self._switch(was_enabled)

    def _switch(self, enabled: bool) -> None:
        self.enabled = enabled
        for layer in self.layers.values():
            # peft's `enable_adapters` also flips requires_grad, which DDP and ZeRO rely on.
            layer._disable_adapters = not enabled

    def factors(self, name: str) -> list[Tensor]:
        """The parameters that adapt the starting model's tensor `name`; none if it is untouched."""
        if not self.enabled:
            return []
        path, _, kind = name.rpartition(".")
        if path == self.table_name:
            return [self.mask_embedding]
        if kind == "weight" and path in self.layers:
            return [self.layers[path].lora_B[_NAME].weight, self.layers[path].lora_A[_NAME].weight]
        return []

    def merge(self, name: str, weight: Tensor) -> Tensor:
        """`weight` with its factors, which must be whole, merged into a copy."""
        match self.factors(name):
            case [mask_embedding]:
                merged = weight.clone()
                merged[self.mask_id] = mask_embedding
                return merged
            case [up, down]:
                scale = self.layers[name.removesuffix(".weight")].scaling[_NAME]
                up, down = (down.T, up.T) if self.transposed else (up, down)
                with torch.autocast(weight.device.type, enabled=False):
                    merged = torch.addmm(weight.float(), up.float(), down.float(), alpha=scale)
                return merged.to(weight.dtype)
        return weight


def source_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The starting model's parameters under their own names. A tied head is not listed again."""
    return {
        name.replace(".base_layer.", "."): parameter
        for name, parameter in model.named_parameters()
        if ".lora_" not in name
    }
