"""The policy: transformers' own causal model, run on packed tokens under block attention.

Shapes: T packed tokens, H hidden size.
"""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from lit_difrl.policy.architecture import Architecture
from lit_difrl.policy.drafter import DraftNetwork
from lit_difrl.policy.layout import Layout
from lit_difrl.policy.lora import Adapter, source_parameters
from lit_difrl.policy.vocabulary import capped, exclude, product

Gather = Callable[[list[Tensor]], AbstractContextManager[Any]]
"""Makes sharded parameters whole for the length of a `with` block."""
# In bf16, these would turn a position in the thousands by whole radians, or pick other experts.
_KEPT_IN_FP32 = ("inv_freq", "e_score_correction_bias")
# Noise in training would make the trainer's log-probabilities differ from the sampler's.
_NOISE = re.compile("dropout|layerdrop|^jitter_noise$")


def whole_shape(weight: Tensor) -> torch.Size:
    """ZeRO-3 empties a parameter, and keeps its shape beside it."""
    return getattr(weight, "ds_shape", weight.shape)


class Head(nn.Linear):
    """The vocabulary head. ZeRO-3 gathers its weight for one call, which `apply` can fill."""

    def forward(self, hidden: Tensor, apply: Callable[[Tensor, Tensor], Any] | None = None) -> Any:
        return super().forward(hidden) if apply is None else apply(hidden, self.weight)


class Policy(nn.Module):
    """A block-diffusion model with its tokenizer. `load_policy` builds one."""

    own_forward = False

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        architecture: Architecture,
        source: str,
        block_size: int,
        shift: bool,
        mask_id: int,
        stop_ids: tuple[int, ...],
        context: int,
        autoregressive: bool,
        drafter: DraftNetwork | None = None,
        layout: Layout | None = None,
        respelled: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.adapter: Adapter | None = None
        self.tokenizer, self.drafter = tokenizer, drafter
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
        self.architecture, self.layout, self.respelled = architecture, layout, respelled or {}
        self.full_attention = layout is not None and layout.family.full_attention
        """Whether every token sees the prompt and the whole canvas, as in LLaDA and Dream."""
        self._adopt_model()
        self.hidden_size, self.vocab_size = self.head.in_features, self.head.out_features
        for name, rule in architecture.attention.items():
            model.get_submodule(name).attention_rule = rule
        # Nothing is ever padded, and a pad token that is also a chat marker must get its gradient.
        model.get_input_embeddings().padding_idx = None

    def _adopt_model(self) -> None:
        for module in self.model.modules():
            rates = ["p"] if isinstance(module, nn.Dropout) else filter(_NOISE.search, vars(module))
            for name in list(rates):
                if isinstance(vars(module)[name], float):
                    setattr(module, name, 0.0)
        weight = self.model.get_output_embeddings().weight
        head = Head(weight.shape[1], len(weight), bias=False, device="meta")
        head.weight = weight
        self.model.set_output_embeddings(head)

    @property
    def head(self) -> Head:
        return self.model.get_output_embeddings()

    @property
    def layers(self) -> list[nn.Module]:
        return [self.model.get_submodule(name) for name in self.architecture.layer_names]

    def is_causal(self, block_size: int | None = None) -> bool:
        """Whether it is an autoregressive model at that block size, or else at its own."""
        return (block_size or self.block_size) == 1 and self.shift and not self.full_attention

    @property
    def has_adapter(self) -> bool:
        return self.adapter is not None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def embed(self, token_ids: Tensor, depths: Tensor | None = None) -> Tensor:
        embeddings = self.model.get_input_embeddings()(token_ids)
        if self.adapter is not None:
            embeddings = self.adapter(token_ids, embeddings)
        if self.drafter is not None and depths is not None:
            embeddings = self.drafter.embed(embeddings, depths)
        return embeddings

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        attention: Any,
        depths: Tensor | None = None,
        routers: list[Tensor] | None = None,
    ) -> Tensor:
        """The head's inputs [T, H], times the logits' scale. `attention` decides who sees whom.

        `depths` [T] is 0 for a clean row, and j for the j-th noisy row of a drafter's state.
        A list given as `routers` gets the logits of each layer's router.
        """
        if self.drafter is not None:
            self.drafter.switch(depths)
        output = self.model.base_model(
            inputs_embeds=self.embed(token_ids, depths)[None],
            position_ids=positions[None],
            use_cache=False,
            block_attention=attention,
            **({} if routers is None else {"output_router_logits": True}),
        )
        if routers is not None:
            routers += output.router_logits
        hidden, scale = output[0].squeeze(0), self.architecture.logits.scale
        return hidden if scale == 1 else hidden * scale

    def logits(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        """[T, V] in fp32, with the mask token left out. `weight` stands in for the head's."""
        logits = product(hidden, self.head.weight if weight is None else weight)
        return exclude(capped(logits, self.architecture.logits.cap), self.mask_id)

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
        model.load_state_dict(weights, strict=False, assign=True)
        if config.tie_word_embeddings:
            model.get_output_embeddings().weight = model.get_input_embeddings().weight
        for name, buffer in self.model.named_buffers(remove_duplicate=False):
            rounded = buffer.is_floating_point() and not name.endswith(_KEPT_IN_FP32)
            _set_buffer(model, name, buffer.to(device, dtype if rounded else None, copy=True))
        model.generation_config = copy.deepcopy(self.model.generation_config)
        # Each of its arguments is kept as the attribute of that name.
        arguments = {name: getattr(self, name) for name in inspect.signature(Policy).parameters}
        arguments.update(model=model, drafter=drafter)
        plain = Policy(**arguments)
        return plain.requires_grad_(False).eval()

    def sampling_copy(self, dtype: torch.dtype, device: torch.device, gather: Gather) -> Policy:
        """A plain copy, but with the adapter beside the weights where bf16 would round it away."""
        adapter = self.adapter
        if adapter is None or not adapter.enabled or dtype == torch.float32:
            return self.plain_copy(dtype, device, gather)
        with adapter.off():
            plain = self.plain_copy(dtype, device, gather)
        plain.adapter = Adapter(plain.model, adapter.lora, self.mask_id)
        plain.follow(self, gather)
        return plain.requires_grad_(False).eval()

    @torch.no_grad()
    def follow(self, source: Policy, gather: Gather) -> None:
        """Bring a sampling copy up to date in place, so that graphs of it stay valid."""
        self.block_size = source.block_size
        if self.adapter is None:
            own = source_parameters(self.model)
            for name, weight in source.whole_weights(gather):
                own[name].copy_(weight)
            return
        assert source.adapter is not None  # and so all else is frozen
        for name in filter(source.adapter.factors, source_parameters(source.model)):
            with gather(factors := source.adapter.factors(name)):
                for copied, factor in zip(self.adapter.factors(name), factors, strict=True):
                    copied.data = copied.data.to(self.dtype).copy_(factor.data)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move and cast as any module does, but keep some buffers in fp32."""
        exact = {name: x for name, x in self.named_buffers() if name.endswith(_KEPT_IN_FP32)}
        super()._apply(fn, recurse)
        for name, buffer in exact.items():
            _set_buffer(self, name, buffer.to(self.get_buffer(name).device))
        return self


def _set_buffer(model: nn.Module, name: str, buffer: Tensor) -> None:
    owner, _, last = name.rpartition(".")
    setattr(model.get_submodule(owner), last, buffer)
