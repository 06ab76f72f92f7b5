"""The policy: transformers' own causal model, run on packed tokens under block attention.

Shapes: T packed tokens, H hidden size.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from lit_difrl.policy.drafter import DraftNetwork
from lit_difrl.policy.lora import Adapter, source_parameters

Gather = Callable[[list[Tensor]], AbstractContextManager[Any]]
"""Makes sharded parameters whole for the length of a `with` block."""


class Head(nn.Linear):
    """The vocabulary head. ZeRO-3 gathers its weight for one call, which `apply` can fill."""

    def forward(self, hidden: Tensor, apply: Callable[[Tensor, Tensor], Any] | None = None) -> Any:
        return super().forward(hidden) if apply is None else apply(hidden, self.weight)


class Policy(nn.Module):
    """A block-diffusion model with its tokenizer. `load_policy` builds one."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        source: str,
        block_size: int,
        shift: bool,
        mask_id: int,
        stop_ids: tuple[int, ...],
        context: int,
        autoregressive: bool,
        adapter: Adapter | None = None,
        drafter: DraftNetwork | None = None,
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.adapter, self.drafter = adapter, drafter
        self.tokenizer = tokenizer
        self.source = source
        """The Hub id or folder that it was loaded from."""
        self.block_size = block_size
        self.shift = shift
        self.mask_id = mask_id
        """Never sampled. A model with a drafter needs none, and has an id past its vocabulary."""
        self.stop_ids = stop_ids
        """Every token that ends a response. The first is the one that ends a chat turn."""
        self.context = context
        self.autoregressive = autoregressive
        """Whether what it was loaded from is an autoregressive model."""

        head = Head(self.hidden_size, model.config.vocab_size, bias=False, device="meta")
        head.weight = model.lm_head.weight
        model.lm_head = head
        # Nothing is ever padded, and a pad token that is also a chat marker must get its gradient.
        model.get_input_embeddings().padding_idx = None

    @property
    def head(self) -> Head:
        return self.model.lm_head

    @property
    def has_adapter(self) -> bool:
        return self.adapter is not None

    @property
    def hidden_size(self) -> int:
        return self.model.config.hidden_size

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def embed(self, token_ids: Tensor, depths: Tensor | None = None) -> Tensor:
        embeddings = self.model.model.embed_tokens(token_ids)
        if self.adapter is not None:
            embeddings = self.adapter(token_ids, embeddings)
        if self.drafter is not None and depths is not None:
            embeddings = self.drafter.embed(embeddings, depths)
        return embeddings

    def forward(
        self, token_ids: Tensor, positions: Tensor, attention: Any, depths: Tensor | None = None
    ) -> Tensor:
        """Hidden states [T, H] after the final norm. `attention` decides who sees whom.

        `depths` [T] is 0 for a clean row, and j for the j-th noisy row of a drafter's state.
        """
        if self.drafter is not None:
            self.drafter.switch(depths)
        output = self.model.model(
            inputs_embeds=self.embed(token_ids, depths)[None],
            position_ids=positions[None],
            use_cache=False,
            block_attention=attention,
        )
        return output[0].squeeze(0)

    def adapter_off(self) -> AbstractContextManager[None]:
        """Run as the starting model. Without an adapter, this changes nothing."""
        return nullcontext() if self.adapter is None else self.adapter.off()

    @torch.no_grad()
    def whole_weights(self, gather: Gather = nullcontext) -> Iterator[tuple[str, Tensor]]:
        """Each tensor of the plain model that this one equals, and of its drafter, by name.

        A tensor is valid only until the next is drawn. With a `gather` that is a collective
        call, every rank must draw them all.
        """
        adapter = self.adapter
        for name, parameter in source_parameters(self.model).items():
            with gather([parameter, *(adapter.factors(name) if adapter else ())]):
                yield name, adapter.merge(name, parameter.data) if adapter else parameter.data

    def plain_copy(
        self,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        gather: Gather = nullcontext,
    ) -> Policy:
        """A frozen copy in eval mode, with the adapter merged, and no hooks or sharding."""
        dtype, device = dtype or self.dtype, device or self.device
        config = copy.deepcopy(self.model.config)
        config.dtype = dtype
        with torch.device("meta"):
            model = type(self.model)(config)
        weights = {
            name: weight.to(device, dtype, copy=True) for name, weight in self.whole_weights(gather)
        }
        drafter = self.drafter
        if drafter is not None:
            drafter = DraftNetwork(model, drafter.config, drafter.source_digest, drafter.revision)
            weights["draft_source"] = model.draft_source.to(device)
        tied = "lm_head.weight" not in weights
        model.load_state_dict(weights, strict=not tied, assign=True)
        if tied:
            model.lm_head.weight = model.get_input_embeddings().weight
        for name, frequencies in self.model.model.rotary_emb.named_buffers():
            setattr(model.model.rotary_emb, name, frequencies.to(device, copy=True))
        model.generation_config = copy.deepcopy(self.model.generation_config)
        plain = Policy(
            model,
            self.tokenizer,
            source=self.source,
            block_size=self.block_size,
            shift=self.shift,
            mask_id=self.mask_id,
            stop_ids=self.stop_ids,
            context=self.context,
            autoregressive=self.autoregressive,
            drafter=drafter,
        )
        return plain.requires_grad_(False).eval()

    def sampling_copy(self, dtype: torch.dtype, device: torch.device, gather: Gather) -> Policy:
        """A plain copy, but with the adapter beside the weights where bf16 would round it away."""
        adapter = self.adapter
        if adapter is None or not adapter.enabled or dtype == torch.float32:
            return self.plain_copy(dtype, device, gather)
        with adapter.off():
            plain = self.plain_copy(dtype, device, gather)
        plain.adapter = Adapter(plain.model, adapter.lora, self.mask_id)
        for name in filter(adapter.factors, source_parameters(self.model)):
            with gather(factors := adapter.factors(name)):
                for copied, factor in zip(plain.adapter.factors(name), factors, strict=True):
                    copied.data = factor.data.to(device, dtype, copy=True)
        return plain.requires_grad_(False).eval()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move and cast as any module does, but keep the rotary frequencies in fp32.

        Rounded to bf16, they turn a position in the thousands by whole radians.
        """
        rotary = self.model.model.rotary_emb
        exact = dict(rotary.named_buffers())
        super()._apply(fn, recurse)
        for name, frequencies in exact.items():
            setattr(rotary, name, frequencies.to(getattr(rotary, name).device))
        return self
