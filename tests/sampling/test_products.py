"""Products with packed weights equal the stock ones, and leave nothing behind."""

import pytest
import torch
from torch import nn

from lit_difrl.policy.vocabulary import logits_without
from lit_difrl.sampling import products
from lit_difrl.sampling.products import Products

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="they are for MKL")


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("hidden, words", [(8, 5), (576, 1531), (1536, 192)])
def test_one_packing_serves_any_number_of_rows(hidden, words):
    head = nn.Linear(hidden, words, bias=False)
    packed = Products(nn.Identity(), head)
    for rows in (*range(1, 20), 127, 128, 129, 500, 2049):
        inputs = torch.randn(rows, hidden)
        torch.testing.assert_close(packed.logits(inputs, 3), logits_without(inputs, head.weight, 3))


def test_layers_give_the_same_output_and_are_restored_after_an_error():
    body = nn.Sequential(*(nn.Linear(8, 8, bias) for bias in (True, True, False)))
    body[0].forward = torch.tanh  # as a library that wraps a layer sets it
    inputs = torch.randn(1, 5, 8)
    expected, packed = body(inputs), Products(body, nn.Linear(8, 4))
    body[2].weight.zero_()  # which only the stock form would see
    with pytest.raises(KeyError), packed.packed():
        actual = body(inputs)
        raise KeyError
    torch.testing.assert_close(actual, expected)
    assert [vars(layer).get("forward") for layer in body] == [torch.tanh, None, None]


def test_weights_too_large_to_copy_are_used_as_they_are(monkeypatch):
    monkeypatch.setattr(products, "MEMORY_SHARE", 1e-12)
    body, head, inputs = nn.Linear(8, 8), nn.Linear(8, 4, bias=False), torch.randn(5, 8)
    plain = Products(body, head)
    assert (plain.layers, plain.packed_head) == ({}, None)
    torch.testing.assert_close(plain.logits(inputs, 3), logits_without(inputs, head.weight, 3))
