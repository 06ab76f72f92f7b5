"""A drafter: low-rank adapters that act on noisy rows alone, in a model that stays as it was.

Shapes: T rows, H hidden size.
"""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from lit_difrl import draws
from lit_difrl.policy.config import Drafter
from lit_difrl.policy.linear import linear
from lit_difrl.policy.projections import embedding_scale, is_transposed, projections

PREFIX = "draft_"
"""Begins a part of the name of each of a drafter's tensors."""
_SEED, _NOISE_STREAM = 0, 2


@dataclass
class Gate:
    """Which rows of the forward are noisy. All of a model's adapters read the same one."""

    noisy: Tensor | None = None
    """[T, 1]; None if no row is."""
    everywhere: bool = False


class DraftingLinear(nn.Linear):
    """A frozen projection, plus `scale * up @ down` on the noisy rows."""

    def __init__(self, source: Any, config: Drafter, gate: Gate) -> None:
        transposed = is_transposed(source)
        inputs, outputs = source.weight.shape if transposed else source.weight.T.shape
        super().__init__(inputs, outputs, device="meta")
        self.transposed = transposed
        self.weight, self.bias = source.weight, source.bias
        self.gate, self.scale = gate, config.alpha / config.rank
        bound = 1 / math.sqrt(self.in_features)
        down = torch.empty(config.rank, self.in_features).uniform_(-bound, bound)
        self.draft_down = nn.Parameter(down.to(self.weight))
        self.draft_up = nn.Parameter(self.weight.new_zeros(self.out_features, config.rank))

    def forward(self, inputs: Tensor) -> Tensor:
        output = linear(inputs, self.weight.T if self.transposed else self.weight, self.bias)
        if self.gate.noisy is None:
            return output
        low_rank = F.linear(inputs.flatten(0, -2), self.draft_down)
        adapted = output.flatten(0, -2).addmm(low_rank, self.draft_up.T, alpha=self.scale)
        adapted = adapted.view_as(output)
        return adapted if self.gate.everywhere else torch.where(self.gate.noisy, adapted, output)


class MarkovHead(nn.Module):
    """What a token adds to the hidden state of the noisy row in its place, which cannot see it."""

    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.inner = nn.Linear(hidden_size, width)
        self.outer = nn.Linear(width, hidden_size, bias=False)
        nn.init.zeros_(self.outer.weight)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.outer(F.silu(self.inner(F.rms_norm(embeddings, embeddings.shape[-1:]))))


class DraftNetwork:
    """Freezes `model` and puts a drafter's tensors into it. They start the same on every rank.

    Args:
        model: The source model.
        config: The drafter's shape.
        source_digest: Its `digest`, from before anything was put into it.
        revision: Its branch, tag or commit on the Hub.
    """

    def __init__(
        self, model: Any, config: Drafter, source_digest: bytes, revision: str | None
    ) -> None:
        self.model, self.config, self.revision, self.gate = model, config, revision, Gate()
        model.requires_grad_(False)
        # A buffer, so that a checkpoint keeps it with the weights that it describes.
        model.register_buffer("draft_source", torch.tensor(list(source_digest), dtype=torch.uint8))
        table = model.get_input_embeddings().weight
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(_SEED)
            for name, layer in projections(model, config.targets).items():
                model.set_submodule(name, DraftingLinear(layer, config, self.gate))
            if config.markov_width:
                model.draft_markov = MarkovHead(table.shape[1], config.markov_width).to(table)
        if config.bidirectional:
            # Summed in fp64, so that the number of threads cannot change the result.
            mean = torch.stack([x.double().sum(0) for x in table.split(4096)]).sum(0) / len(table)
            scale = 1.0 if table.is_meta else embedding_scale(model)
            masks = (mean * scale).to(table).repeat(config.tokens, 1)
            model.draft_masks = nn.Embedding.from_pretrained(masks, freeze=False)

    @property
    def source_digest(self) -> bytes:
        return bytes(self.model.draft_source.tolist())

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if PREFIX in name}

    def noise(self, keys: ArrayLike, *coordinates: ArrayLike) -> NDArray[np.int64]:
        """Token ids for noisy rows. A mask drafter puts its own vectors in their place."""
        uniform = draws.uniform(keys, *coordinates, _NOISE_STREAM).astype(np.float64)
        return (uniform * self.model.config.vocab_size).astype(np.int64)

    def embed(self, embeddings: Tensor, depths: Tensor) -> Tensor:
        """[T, H], with a mask's vector on each noisy row."""
        if not self.config.bidirectional:
            return embeddings
        masks = self.model.draft_masks((depths - 1).clamp(min=0))
        return torch.where(depths[:, None] > 0, masks, embeddings)

    def correction(self, token_ids: Tensor) -> Tensor:
        """[T, H]: what the Markov head adds to noisy rows, given the tokens in their places."""
        return self.model.draft_markov(self.model.get_input_embeddings()(token_ids))

    def switch(self, depths: Tensor | None) -> None:
        """Adapt the noisy rows until the next call, since a backward pass may run them again."""
        self.gate.noisy = None if depths is None else depths[:, None] > 0
        # Training runs the noisy rows apart, so nothing needs choosing. Asking would stall a GPU.
        self.gate.everywhere = depths is not None and depths.is_cpu and bool(depths.all())


def digest(model: nn.Module) -> bytes:
    """Tells a model's weights from any other's, whether they were loaded in fp32 or in bf16."""
    hashed = hashlib.blake2b(digest_size=16)
    for name, weight in sorted(model.named_parameters()):
        bits = weight.detach().bfloat16().view(torch.int16).numpy()
        hashed.update(f"{name}{bits.shape}".encode())
        hashed.update(bits.sum(-1, dtype=np.int64).tobytes())
    return hashed.digest()
