"""Draws follow the distribution, and the rules reveal what worked examples say."""

import numpy as np
import pytest
import torch

from lit_difrl import draws
from lit_difrl.sampling import Decoding
from lit_difrl.sampling.unmasking import choose, draw, likeliest

IDS = [0, 255, 256, 599]  # at the edges of the groups that a draw goes through
PROBS = [0.1, 0.4, 0.2, 0.3]


def logits(rows):
    row = torch.full((600,), -1e9)
    row[IDS] = torch.tensor(PROBS).log()
    return row.repeat(rows, 1)


@pytest.mark.parametrize(
    "settings, weights",
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_candidates_follow_the_filtered_distribution(settings, weights):
    count, decoding = 10_000, Decoding(**settings)
    uniforms = draws.uniform(draws.key(0), np.arange(count)[:, None], np.arange(2))
    candidates, logprobs, confidence = draw(logits(count), torch.from_numpy(uniforms), decoding)

    shares = candidates.bincount(minlength=600)[IDS] / count
    assert shares.tolist() == pytest.approx(np.divide(weights, sum(weights)), abs=0.015)
    assert set(candidates.tolist()) == {i for i, w in zip(IDS, weights, strict=True) if w}
    row = logits(1)[0]
    tempered = (row / (decoding.temperature or 1)).log_softmax(-1)
    torch.testing.assert_close(logprobs, tempered[candidates])
    torch.testing.assert_close(confidence, row.exp()[candidates])


def test_the_most_extreme_uniforms_draw_possible_tokens():
    edges = torch.tensor([2**-24, 1 - 2**-24])
    candidates, _, _ = draw(logits(4), torch.cartesian_prod(edges, edges), Decoding())
    assert candidates.tolist() == [0, 255, 599, 599]


@pytest.mark.parametrize(
    "rule, certainty, quota, revealed",
    [
        ("static", [1, 0.2, 0.95, 0.99], 1, [3]),
        ("static", [1, 0.5, 0.5, 0.5], 2, [1, 2]),
        ("static", [1, 0.5, 0.5, 0.5], 4, [1, 2, 3]),
        ("dynamic", [1, 0.2, 0.95, 0.99], 1, [2, 3]),
        ("dynamic", [1, 0.2, 0.4, 0.3], 1, [2]),
        ("sequential", [1, 0.2, 0.1, 0.99], 2, [1, 2]),
        ("entropy", [0, -0.3, -0.25, -0.1], 1, [2, 3]),
        ("entropy", [0, -3.0, -2.0, -4.0], 1, [2]),
    ],
)
def test_what_each_rule_reveals(rule, certainty, quota, revealed):
    masked = torch.tensor([[False, True, True, True]])
    decoding = Decoding(unmasking=rule, threshold=0.9, entropy_bound=0.5)
    reveal = choose(torch.tensor([certainty]), masked, torch.tensor([quota]), decoding)
    assert reveal[0].nonzero().flatten().tolist() == revealed


@pytest.mark.parametrize("width", [5, 256, 257, 5000])
def test_searching_by_group_finds_what_a_whole_search_does(width):
    logits = torch.randn(40, width, generator=torch.Generator().manual_seed(0))
    for ours, plain in zip(
        likeliest(logits, 12), logits.softmax(-1).topk(min(12, width)), strict=True
    ):
        assert ours.equal(plain)
    tied = logits.round()
    assert draw(tied, torch.zeros(40, 2), Decoding(temperature=0))[0].equal(tied.argmax(-1))
