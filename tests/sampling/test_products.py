"""The quicker forms of a round's products equal the stock ones, and leave nothing behind."""

import pytest
import torch

from lit_difrl.policy.vocabulary import logits_without
from lit_difrl.sampling.products import WORDS_AT_ONCE, Projections, round_logits

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="they are for MKL")


def test_logits_over_several_runs_of_words():
    torch.manual_seed(0)
    inputs = torch.randn(5, 8), torch.randn(2 * WORDS_AT_ONCE + 3, 8), WORDS_AT_ONCE + 1
    torch.testing.assert_close(round_logits(*inputs), logits_without(*inputs))


def test_layers_give_the_same_output_and_are_restored_after_an_error():
    torch.manual_seed(0)
    body = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias) for bias in (True, True, False)))
    body[0].forward = torch.tanh  # as a library that wraps a layer sets it
    inputs = torch.randn(1, 5, 8)
    expected = body(inputs)
    with pytest.raises(KeyError), Projections(body).weight_first():
        actual = body(inputs)
        raise KeyError
    torch.testing.assert_close(actual, expected)
    assert not actual.is_contiguous(), "the stock form ran"
    assert [vars(layer).get("forward") for layer in body] == [torch.tanh, None, None]
