"""The test that earns a model its trust: run our way, it gives its own forward's logits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_difrl.policy.architecture import Unsupported, attending_by
from lit_difrl.policy.fast_path import FastPaths, disagreement
from lit_difrl.policy.hub import first_line
from lit_difrl.policy.memory import is_out_of_memory
from lit_difrl.policy.model import Policy
from lit_difrl.policy.packed_attention import PackedAttention
from lit_difrl.policy.projections import embedding_scale

PIECE = 6
"""The probe is three pieces of so many tokens."""


@contextmanager
def probing() -> Iterator[None]:
    """A model that raises when it is probed cannot be run our way either."""
    try:
        yield
    except Exception as error:  # a model's own code can raise anything
        if isinstance(error, Unsupported) or is_out_of_memory(error):
            raise
        raise Unsupported(f"its forward fails: {first_line(error)}") from error


def require_plain_layers(model: Any) -> None:
    """The mask token needs a row in one table, and the chunked head one plain product."""
    if getattr(model, "_is_stateful", False):
        raise Unsupported("it has recurrent or hybrid layers")
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if not isinstance(head, nn.Linear) or head.bias is not None or not _is_product(head):
        raise Unsupported("its head has a bias, or is not one linear layer")
    if not isinstance(table, nn.Embedding) or len(table.weight) != head.out_features:
        raise Unsupported("its embeddings are not one table with a row for each logit")
    rows = table(torch.arange(2))
    if disagreement(rows.detach(), table.weight.detach()[:2] * embedding_scale(model), rows.dtype):
        raise Unsupported("its embedding layer does more than scale its table's rows")
    if getattr(model.config, "hidden_size_per_layer_input", None):
        raise Unsupported("each of its layers has embeddings of its own")
    shared = len(list(model.named_parameters(remove_duplicate=False))) - len([*model.parameters()])
    if shared > (head.weight is table.weight):
        raise Unsupported("its layers share weights")


@torch.no_grad()
def _is_product(head: nn.Linear) -> bool:
    """The policy puts a plain head in its place, and a subclass may do more."""
    rows = head.weight[:2]
    return type(head) is nn.Linear or not disagreement(head(rows), rows @ head.weight.T, rows.dtype)


def probe_tokens(model: Any, draw: int = 0) -> Tensor:
    rows, generator = model.get_input_embeddings().num_embeddings, np.random.default_rng(draw)
    return torch.from_numpy(generator.integers(0, min(rows, 2**14), 3 * PIECE))


@torch.no_grad()
def stock_logits(model: Any, token_ids: Tensor) -> Tensor:
    with attending_by(model, "eager"):
        return model(input_ids=token_ids[None], use_cache=False).logits[0].float()


def require_causal(model: Any, expected: Tensor) -> None:
    first = stock_logits(model, probe_tokens(model)[:PIECE])
    if disagreement(first, expected[:PIECE], model.dtype):
        raise Unsupported("it is not causal, since later tokens change earlier logits")


@contextmanager
def in_fp32(policy: Policy) -> Iterator[None]:
    """Compute in fp32, with each layer widened only while it runs.

    In bf16, rounding can part two right results further than a right one from a wrong one.
    """
    narrow = {x: x.data for x in policy.parameters() if x.dtype.itemsize < 4}

    def widen(wide: bool, weights: Iterable[Any]) -> None:
        for weight in filter(narrow.__contains__, weights):
            weight.data = narrow[weight].float() if wide else narrow[weight]

    with ExitStack() as undo:
        undo.callback(widen, False, narrow)
        widen(True, narrow.keys() - {x for layer in policy.layers for x in layer.parameters()})
        for layer in policy.layers:
            undo.push(layer.register_forward_pre_hook(lambda x, _: widen(True, x.parameters())))
            undo.push(layer.register_forward_hook(lambda x, *_: widen(False, x.parameters())))
        yield


def require_same_logits(policy: Policy) -> None:
    # Where two experts all but tie, rounding picks one. A fault shows on other tokens too.
    if _difference(policy, 0) and (problem := _difference(policy, 1)):
        raise Unsupported(
            f"packed with other tokens, it does not give its own logits ({problem}), as when "
            "tokens meet outside attention, or a layer counts positions itself"
        )


@torch.no_grad()
def _difference(policy: Policy, draw: int) -> str | None:
    """Pack the probe with its pieces out of order, as a micro-batch holds a sequence.

    A model whose tokens meet outside attention, or that counts positions itself, then differs.
    """
    token_ids = probe_tokens(policy.model, draw)
    expected = stock_logits(policy.model, token_ids)
    places = np.array([0, 2 * PIECE, PIECE])
    positions = (places[:, None] + np.arange(PIECE)).ravel()  # the order is its own inverse
    seen = (positions[:, None] + 1 - np.arange(3) * PIECE).clip(0, PIECE)
    spans = np.stack([np.broadcast_to(places, seen.shape), places + seen], axis=-1)
    attention = PackedAttention(spans, positions, policy.device, FastPaths())
    generator = torch.get_rng_state()
    policy.train(not policy.own_forward)
    hidden = policy(token_ids[positions], torch.from_numpy(positions), attention)
    if not (policy.own_forward or torch.get_rng_state().equal(generator)):
        raise Unsupported("it draws random numbers when it trains, which the sampler cannot replay")
    # The mask's logit is left out of every softmax, and its row may be new.
    kept = torch.arange(expected.shape[1]) != policy.mask_id
    actual = policy.eval().logits(hidden)[positions, : len(kept)]
    if not expected.isfinite().all():
        return None
    return disagreement(actual[:, kept], expected[:, kept], hidden.dtype)
