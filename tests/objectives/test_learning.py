"""On a tiny model, what each objective optimises really improves."""

from dataclasses import replace
from statistics import fmean

import pytest

from lit_difrl.objectives import (
    DPO,
    IPO,
    SFT,
    Distill,
    PolicyGradient,
    ProcessReward,
    SelfImitation,
    ValueModel,
    WeightedSum,
    policy_gradient,
)
from lit_difrl.objectives.advantages import group_advantages
from lit_difrl.policy.config import Lora
from tests.training.helpers import Bench, adam, graded, row

ROWS = [row(q, response=a, chosen=a, rejected="nope") for q, a in [("a", "one"), ("b", "three")]]
ADAPTERS = pytest.mark.parametrize("lora", [None, Lora(rank=4)], ids=["whole", "lora"])


def low_share(sample):
    """The reward: the share of the response's tokens that are in the vocabulary's first half."""
    return fmean(token < 128 for token in sample.trajectory.token_ids[: sample.trajectory.length])


def reward_gain(folders, objective, reward=low_share, lora=None):
    bench = Bench(folders["qwen2"], objective, adam(1e-2), lora=lora)
    shares = []
    for _ in range(12):
        samples = graded(bench.sample([4], 24, max_new_tokens=4), reward)
        shares.append(fmean(map(low_share, samples)))
        bench.train(samples)
    return fmean(shares[-2:]) - fmean(shares[:2])


@pytest.mark.parametrize(
    "settings",
    [{}, {"shrink": 2}, {"states": "random"}, {"states": "coupled", "kl_anchor": "reference"}],
    ids=str,
)
def test_policy_gradient_raises_the_reward(folders, settings):
    assert reward_gain(folders, PolicyGradient(truncated="keep", **settings)) > 0.2


def test_with_the_advantage_flipped_the_reward_falls(folders, monkeypatch):
    monkeypatch.setattr(policy_gradient, "group_advantages", lambda *a: -group_advantages(*a))
    assert reward_gain(folders, PolicyGradient(truncated="keep")) < -0.2


def test_policy_gradient_with_lora_and_a_reference(folders):
    objective = PolicyGradient(truncated="keep", kl_anchor="reference")
    assert reward_gain(folders, objective, lora=Lora(rank=4)) > 0.2


def test_policy_gradient_with_a_value_model(folders):
    objective = PolicyGradient(truncated="keep", value=ValueModel("own", lr_scale=1.0))
    assert reward_gain(folders, objective) > 0.2
    assert objective.value.head.weight.any()


def test_a_weighted_sum_raises_the_reward(folders):
    terms = {"rl": PolicyGradient(truncated="keep"), "distill": Distill()}
    assert reward_gain(folders, WeightedSum(terms, {"distill": 0.05})) > 0.2


def test_a_judge_teaches_what_the_outcome_does_not(folders):
    judge = ProcessReward(function=lambda _, prefix: 1 if prefix.isascii() else -1, every=1)
    objective = PolicyGradient(truncated="keep", process_reward=judge)
    bench, scores = Bench(folders["qwen2"], objective, adam(1e-2)), []
    for _ in range(12):
        samples = bench.sample([4], 24, max_new_tokens=2, unmasking="sequential")
        scores.append(bench.train(graded(samples, lambda _: 0.0))["train/process_reward"])
    assert scores[-1] > scores[0] + 0.5


def test_the_speed_reward_raises_tokens_a_round(folders):
    objective = PolicyGradient(truncated="keep", speed_reward=1.0)
    bench, speeds = Bench(folders["qwen2"], objective, adam(1e-2)), []
    for _ in range(12):
        samples = graded(bench.sample([4], 24, max_new_tokens=4, threshold=0.02), lambda _: 1.0)
        speeds.append(fmean(s.trajectory.length / s.trajectory.round_count for s in samples))
        bench.train(samples)
    assert speeds[-1] > speeds[0] + 1


@ADAPTERS
def test_self_imitation_gives_the_same_response_in_fewer_rounds(folders, lora):
    bench = Bench(folders["qwen2"], SelfImitation(), adam(1e-2), lora=lora)

    def respond():
        (sample,) = bench.sample([4], max_new_tokens=4, temperature=0.0, threshold=0.5)
        return sample

    sample = respond()
    sample.trajectory = before = replace(sample.trajectory, stop_reason="stop_token")
    for _ in range(40):
        bench.train(graded([sample], lambda _: 1.0))
    after = respond().trajectory
    assert after.token_ids == before.token_ids
    assert (before.round_count, after.round_count) == (4, 1)


@ADAPTERS
def test_distillation_brings_the_student_to_the_teacher(folders, lora):
    bench = Bench(folders["qwen2"], Distill(), adam(1e-2), lora=lora)
    losses = [bench.train(bench.sample([4], 8, max_new_tokens=4))["train/loss"] for _ in range(12)]
    assert fmean(losses[-2:]) < 0.7 * losses[0]


@ADAPTERS
def test_sft_learns_the_responses(folders, lora):
    bench = Bench(folders["qwen2"], SFT("coupled"), adam(3e-3), lora=lora)
    samples = bench.references(ROWS, "response")
    for _ in range(60):
        bench.train(samples)
    made = bench.sample([s.trajectory.prompt_ids for s in samples], temperature=0.0)
    assert [sample.trajectory.text for sample in made] == ["one", "three"]


@ADAPTERS
@pytest.mark.parametrize("kind", [DPO, IPO])
def test_preference_training_widens_the_margin(folders, kind, lora):
    bench = Bench(folders["qwen2"], kind(), adam(2e-3), lora=lora)
    samples = bench.references(ROWS, "chosen", "rejected")
    first, *_, last = (bench.train(samples) for _ in range(8))
    assert first["train/margin"] == pytest.approx(0, abs=1e-5)
    assert last["train/margin"] > 0.2
    assert last["train/preference_accuracy"] == 1
    assert last["train/loss"] < first["train/loss"]
