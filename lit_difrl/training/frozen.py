"""A teacher or reference model, held outside the module tree: never sharded, trained or saved."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lit_difrl.policy import (
    Policy,
    PolicyConfig,
    inspect_model,
    load_policy,
    require_same_tokenizer,
)
from lit_difrl.policy.model import Gather


class Frozen:
    """A model that does not train.

    Args:
        name: A Hub id or folder. None: the starting model, which under LoRA is the policy with
            its adapter off.
        offload: Keep it on the CPU between uses.
    """

    def __init__(self, name: str | None = None, offload: bool = False) -> None:
        self.name, self.offload = name, offload
        self.model: Policy | None = None
        self.loaded = self.refreshed = False

    def load(self, policy: Policy, dtype: torch.dtype) -> None:
        """Call while `policy` still is the starting model."""
        if self.loaded:
            return
        self.dtype, self.loaded = dtype, True
        if self.name is not None:
            source = inspect_model(self.name)  # of a drafter, the model that it is for
            config = PolicyConfig(source.name, revision=source.revision)
            self.model = load_policy(config, dtype).requires_grad_(False)
            require_same_tokenizer(policy, self.model)
            if self.model.autoregressive:  # it has no block grid of its own
                self.model.block_size, self.model.shift = policy.block_size, policy.shift
        elif not policy.has_adapter:
            self.model = policy.plain_copy(dtype)

    @contextmanager
    def use(
        self, policy: Policy, device: torch.device, keep_head: bool = False
    ) -> Iterator[Policy]:
        """The model, on `device`. With `keep_head`, its head stays there when it is offloaded."""
        if self.model is None:
            with policy.adapter_off():
                yield policy
            return
        try:
            yield self.model.to(device)
        finally:
            if self.offload:
                self.model.to("cpu").head.to(device if keep_head else "cpu")

    def refresh(self, policy: Policy, gather: Gather) -> None:
        """Become a copy of the policy as it is now. All ranks must call this."""
        self.model = None
        self.model, self.refreshed = policy.plain_copy(self.dtype, "cpu", gather), True

    def state_dict(self) -> dict[str, Tensor] | None:
        """The weights, if they are no longer what `load` gives."""
        return dict(self.model.whole_weights()) if self.model and self.refreshed else None

    def load_state_dict(
        self, weights: dict[str, Any] | None, policy: Policy, gather: Gather
    ) -> None:
        if weights is not None:
            self.refresh(policy, gather)
            assert self.model is not None
            for name, tensor in self.model.whole_weights():
                tensor.copy_(weights[name])
