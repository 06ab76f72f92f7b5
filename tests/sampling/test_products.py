"""The quicker forms of a round's products equal the stock ones, and leave nothing behind."""

import pytest
import torch
from torch import nn

from lit_difrl.policy.vocabulary import logits_without
from lit_difrl.sampling import packed, products
from lit_difrl.sampling.products import PACK_FROM_TOKENS, WORDS_AT_ONCE, Products

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="they are for MKL")


@pytest.fixture(params=["weight first", "MKL", "oneDNN"])
def tokens(request, monkeypatch):
    """A response's length that, with the processor, chooses each form of the product."""
    monkeypatch.setattr(packed, "_is_amd", lambda: request.param == "oneDNN")
    return 1 if request.param == "weight first" else PACK_FROM_TOKENS


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("hidden, words", [(8, 2 * WORDS_AT_ONCE + 3), (576, 1531), (1536, 192)])
def test_logits_of_any_number_of_rows(tokens, hidden, words):
    head = nn.Linear(hidden, words, bias=False)
    quick = Products(nn.Identity(), head, tokens)
    for rows in (*range(1, 20), 127, 128, 129, 500, 2049):
        inputs = torch.randn(rows, hidden)
        torch.testing.assert_close(quick.logits(inputs, 3), logits_without(inputs, head.weight, 3))


def test_layers_give_the_same_output_and_are_restored_after_an_error(tokens, monkeypatch):
    body = nn.Sequential(*(nn.Linear(8, 8, bias) for bias in (True, True, False)))
    body[0].forward = torch.tanh  # as a library that wraps a layer sets it
    inputs = torch.randn(1, 37, 8)
    expected = body(inputs)
    monkeypatch.setattr(nn.Linear, "forward", None)  # so that the stock form cannot run
    with pytest.raises(KeyError), Products(body, nn.Linear(8, 4), tokens).quicker():
        actual = body(inputs)
        raise KeyError
    torch.testing.assert_close(actual, expected)
    assert [vars(layer).get("forward") for layer in body] == [torch.tanh, None, None]


@pytest.mark.parametrize(
    "tokens, share, copied",
    [(PACK_FROM_TOKENS, 0.25, True), (PACK_FROM_TOKENS - 1, 0.25, False), (999, 1e-12, False)],
)
def test_weights_are_copied_only_for_long_responses_and_with_room(
    monkeypatch, tokens, share, copied
):
    monkeypatch.setattr(products, "MEMORY_SHARE", share)
    head = nn.Linear(8, 4, bias=False)
    quick = Products(nn.Identity(), head, tokens)
    head.weight.zero_()
    assert bool(quick.logits(torch.randn(5, 8), 3)[:, :3].any()) is copied


def test_onednn_sees_few_shapes_and_little_padding():
    counts = {rows: packed._common_count(rows) for rows in range(1, 2049)}
    assert all(rows <= count <= rows * 1.125 for rows, count in counts.items())
    assert len(set(counts.values())) == 72
