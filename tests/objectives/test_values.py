"""Each objective's arithmetic, against values worked out by hand."""

import math

import numpy as np
import pytest
import torch

from lit_difrl.objectives import DPO, IPO, PolicyGradient, ProcessReward, Tokens, ValueModel
from lit_difrl.objectives.advantages import group_advantages, returns_and_advantages
from lit_difrl.objectives.divergences import jensen_shannon, kl, with_rest
from lit_difrl.objectives.judge import read_vote
from lit_difrl.objectives.value import value_loss
from lit_difrl.types import Grade
from tests.training.helpers import Bench, made_up

ln = math.log


def logs(*probabilities):
    return torch.tensor([probabilities]).log()


def prepared(folders, samples, **settings):
    bench = Bench(folders["qwen3"], PolicyGradient(**{"standardize": False, **settings}))
    step = bench.step()
    examples = bench.objective.prepare(samples, step)
    bench.objective.annotate(examples, step)
    return examples, step.means()


def advantages(folders, samples, **settings):
    return [example.data["advantage"] for example in prepared(folders, samples, **settings)[0]]


def group(*rewards, slot=0):
    return [made_up(4, [0, 1, 2, 3], slot=slot, index=i, reward=r) for i, r in enumerate(rewards)]


def test_divergences():
    p, q = logs(0.5, 0.5), logs(0.25, 0.75)
    assert kl(p, q) == pytest.approx(0.5 * ln(2) + 0.5 * ln(2 / 3))
    to_middle = (0.5 * ln(4 / 3) + 0.5 * ln(4 / 5), 0.25 * ln(2 / 3) + 0.75 * ln(6 / 5))
    assert jensen_shannon(p, q, 0.5) == pytest.approx(sum(to_middle) / 2, abs=1e-6)


def test_the_rest_of_a_confident_model_is_not_rounded_to_nothing():
    found = with_rest(logs(1.0, 1e-20, 2e-20), torch.tensor([[0]]))
    assert found[0].tolist() == pytest.approx([0, ln(3e-20)])


def test_the_clipped_loss_and_its_penalty(folders):
    objective = PolicyGradient(clip_high=0.3, kl_weight=0.1)
    step = Bench(folders["qwen3"], objective).step()
    data = {
        "old": logs(0.25, 0.25, 1.0, 1.0)[0],  # ratios of 2, 2, 1/2 and 1/2
        "anchor": logs(0.5, 0.5, 0.5, 0.25)[0],
        "advantage": torch.tensor([1.0, -1.0, 1.0, -1.0]),
    }
    tokens = Tokens(torch.zeros(4, 2), torch.zeros(4, dtype=torch.int64), None, data, None)
    penalty = 0.5 - 1 + ln(2)
    assert objective.loss(tokens, step).tolist() == pytest.approx(
        [-1.3, 2, -0.5, 0.8 + 0.1 * penalty]
    )
    assert step.means() == pytest.approx({"train/clip_fraction": 0.5, "train/kl": penalty / 4})


def test_group_advantages():
    assert group_advantages([1, 0, 0, 0], False).tolist() == [0.75, -0.25, -0.25, -0.25]
    assert group_advantages([3, 1], True) == pytest.approx([1, -1], abs=1e-5)
    assert group_advantages([0.3] * 8, True).tolist() == [0] * 8


def test_a_missing_reward_is_left_out_of_its_group(folders):
    assert advantages(folders, group(1.0, None, math.nan, math.inf, 0.0)) == [0.5, -0.5]


def test_the_band_goes_by_accuracy_and_not_by_partial_credit(folders):
    samples = group(0.5, 0.4, 0.6, 0.5) + group(1, 0, 0, 0, slot=1) + group(1, 1, 1, 0, slot=2)
    examples, metrics = prepared(folders, samples, accuracy_band=(0.25, 0.7))
    assert {example.sample.slot for example in examples} == {1}
    assert metrics["train/groups_dropped"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("truncated", "expected"),
    [("wrong", [2 / 3, -1 / 3, -1 / 3]), ("drop", [0.5, -0.5]), ("keep", [1 / 3, -2 / 3, 1 / 3])],
)
def test_truncation(folders, truncated, expected):
    samples = [*group(1, 0), made_up(4, [0, 1, 2, 3], index=2, reward=1, stop="length")]
    assert advantages(folders, samples, truncated=truncated) == pytest.approx(expected)


def test_speed_pays_only_a_correct_response(folders):
    cases = [([0, 1, 2, 3], 1), ([0, 0, 1, 1], 1), ([0, 0, 0, 0], 1), ([0, 0, 0, 0], 0)]
    samples = [made_up(4, rounds, index=i, reward=r) for i, (rounds, r) in enumerate(cases)]
    rewards = np.array([1, 1.1, 1.3, 0])
    assert advantages(folders, samples, speed_reward=0.3) == pytest.approx(rewards - rewards.mean())


def test_step_level_gae():
    # Three rounds, with mean values 0.3, 0.5 and 0.7. Round 1 revealed nothing that is scored.
    rounds, rewards = [2, 0, 0, 3, 3], np.array([0.2, 0, 0, 1, 1])
    values = np.array([0.5, 0.2, 0.4, 0.6, 0.8])
    returns, found = returns_and_advantages(rounds, rewards, values, gamma=0.9, lam=0.5)
    assert returns == pytest.approx([1.1, 0.99, 0.99, 1, 1])
    second = 0.2 + 0.9 * 0.7 - 0.5 + 0.45 * 0.3
    first = 0.9 * 0.5 + 0.45 * second
    assert found == pytest.approx([second, first - 0.2, first - 0.4, 0.4, 0.2])


def test_the_value_loss_takes_the_worse_of_clipped_and_plain():
    values, old, returns = torch.tensor([[0.9, 0.1, -0.5], [0, 0, 0], [1, 1, 1]])
    assert value_loss(values, old, returns, 0.2).tolist() == pytest.approx([0.32, 0.405, 1.125])


def test_process_rewards_land_on_the_last_round_before_each_cut(folders):
    samples = [made_up(4, [1, 0, 2, 3], index=i) for i in range(2)]
    samples[0].grade, samples[1].grade = Grade(1.0, True), Grade(0.0, False)
    votes, prefixes = iter([-1, -1, -1, 1, 1, 1]), []
    judge = ProcessReward(function=lambda _, text: prefixes.append(text) or next(votes), every=2)
    good, bad = prepared(folders, samples, process_reward=judge)[0]
    assert set(prefixes) == {"+,"}
    # In order of reveal. The judge overrules the outcome at the cut, in round 1.
    at_cut = -1 + 0.99**2 * 0.5
    expected = np.array([0.99 * at_cut, at_cut, 0.99 * 0.5, 0.5])
    assert good.data["advantage"].numpy() == pytest.approx(expected, abs=1e-5)
    assert bad.data["advantage"].numpy() == pytest.approx(-expected, abs=1e-5)


def test_the_outcome_stands_in_when_the_votes_differ(folders):
    votes = iter([-1, -1, 1, 1, 1, -1])
    judge = ProcessReward(function=lambda *_: next(votes), every=2)
    (good, _), metrics = prepared(folders, group(1, 0), process_reward=judge, gamma=0.0)
    assert good.data["advantage"].tolist() == pytest.approx([0, 1, 0, 0.5], abs=1e-5)
    assert metrics["train/judge_agreement"] == 0


@pytest.mark.parametrize(
    ("reply", "vote"),
    [(r"\boxed{1}", 1), (r"not \boxed{1} but \boxed{ -1 }", -1), (r"\boxed{12}", 0), ("1", 0)],
)
def test_votes_are_read_from_the_last_box(reply, vote):
    assert read_vote(reply) == vote


def test_pair_losses():
    assert DPO(beta=0.5).pair_loss(torch.tensor(2.0)) == pytest.approx(ln(1 + 1 / math.e))
    assert IPO(beta=0.1).pair_loss(torch.tensor(2.0)) == pytest.approx(9)


@pytest.mark.parametrize(
    ("rewards", "standardize", "outcomes"),
    [((3, 1), True, [1, -1]), ((3, 1), False, [3, 1]), ((3,), True, [3]), ((3, 3), True, [])],
)
def test_the_outcome_that_a_value_model_learns(folders, rewards, standardize, outcomes):
    examples, _ = prepared(folders, group(*rewards), value=ValueModel(), standardize=standardize)
    assert [float(e.data["return"][0]) for e in examples] == pytest.approx(outcomes, abs=1e-5)
