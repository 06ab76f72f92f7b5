"""Objectives with more parts than a token loss, against plain loops."""

import math

import pytest
import torch

from lit_difrl.objectives import (
    DPO,
    IPO,
    SFT,
    Distill,
    PolicyGradient,
    SelfImitation,
    ValueModel,
    WeightedSum,
)
from lit_difrl.policy.config import Lora
from tests.training import plain
from tests.training.helpers import Bench, adam, assert_same_gradients, graded, made_up, row
from tests.training.plain import Plain

PAIRS = [row("a", chosen="yes, it is", rejected="no"), row("bc", chosen="", rejected="never")]


@pytest.mark.parametrize(("kind", "budget", "shift"), [(DPO, 4096, False), (IPO, 1, True)])
def test_preference_losses(folders, kind, budget, shift):
    objective = kind(beta=0.3)
    bench = Bench(folders["qwen2"], objective, update={"micro_batch_tokens": budget}, shift=shift)
    reference = Plain(bench.policy)
    bench.perturb()
    policy, samples = Plain(bench.policy), bench.references(PAIRS, "chosen", "rejected")
    gains = torch.stack(
        [
            plain.lower_bound(policy, e.sample, e.states)
            - plain.lower_bound(reference, e.sample, e.states).detach()
            for e in objective.prepare(samples, bench.step())
        ]
    )
    margins = gains[::2] - gains[1::2]
    losses = -(0.3 * margins).sigmoid().log() if kind is DPO else (margins - 1 / 0.6) ** 2

    metrics = bench.train(samples)
    assert metrics["train/loss"] == pytest.approx(losses.mean().item(), rel=1e-4)
    assert metrics["train/margin"] == pytest.approx(0.3 * margins.mean().item(), abs=1e-4)
    assert metrics["train/preference_accuracy"] == (margins > 0).float().mean()
    assert_same_gradients(bench.gradients[0], policy.gradients(losses.mean()))


def test_half_a_pair_is_left_out(folders):
    bench = Bench(folders["qwen2"], DPO())
    samples = bench.references(PAIRS, "chosen", "rejected")
    examples = bench.objective.prepare(samples[1:], bench.step())
    assert [example.sample for example in examples] == samples[2:]


def test_self_imitation_scores_correct_finished_responses_wherever_they_were_masked(folders):
    bench = Bench(folders["qwen3"], SelfImitation())
    samples = [
        made_up(4, [1, 0, 1, 2], length=3, slot=0, reward=1.0),
        made_up(4, [0, 1, 2, 3], slot=1, reward=0.3),
        made_up(4, [0, 1, 2, 3], slot=2, reward=1.0, stop="length"),
        made_up(4, [0, 1, 2, 3], slot=3),
    ]
    (example,) = bench.objective.prepare(samples, bench.step())
    assert example.sample is samples[0]
    assert example.states.masked.tolist() == [[1, 1, 1, 1], [1, 0, 1, 1]]
    assert example.states.scored.tolist() == [[1, 1, 1, 0], [1, 0, 1, 0]]

    policy = Plain(bench.policy)
    loss = -sum(policy.logprobs(example.sample, example.states)) / 5
    metrics = bench.train(samples)
    assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["train/imitated_share"] == 0.25
    assert_same_gradients(bench.gradients[0], policy.gradients(loss))


def test_a_weighted_sum_is_the_sum_of_its_terms_on_one_forward(folders):
    def run(objective):
        bench = Bench(folders["qwen3"], objective)
        samples = graded(bench.sample([5, 6], 2, max_new_tokens=7))
        bench.perturb()
        return bench.train(samples)["train/loss"], bench.gradients[0], bench.work["trained"]

    def terms():
        return {"distill": Distill(), "rl": PolicyGradient(truncated="keep")}

    distill, rl = map(run, terms().values())
    loss, gradients, tokens = run(WeightedSum(terms(), {"distill": 0.25}))
    assert loss == pytest.approx(0.25 * distill[0] + rl[0], abs=1e-5)
    assert_same_gradients(gradients, {k: 0.25 * v + rl[1][k] for k, v in distill[1].items()})
    assert tokens < rl[2] + distill[2] / 4


def test_a_sum_may_mix_rollouts_and_references(folders):
    objective = WeightedSum({"distill": Distill(), "sft": SFT()}, {"sft": 2.0})
    bench, alone = Bench(folders["qwen3"], objective), Bench(folders["qwen3"], SFT())
    references = bench.references([row(response="so it is")], "response")
    assert objective.origins(references[0].row, 0.5) == ("rollout", "response")
    metrics = bench.train(bench.sample([5]) + references)
    assert metrics["train/loss/sft"] == pytest.approx(2 * alone.train(references)["train/loss"])
    assert metrics["train/loss"] == metrics["train/loss/sft"] + metrics["train/loss/distill"]


@pytest.mark.parametrize("backbone", ["shared", "own"])
def test_the_value_model_reads_each_token_in_the_state_it_was_revealed_from(folders, backbone):
    objective = PolicyGradient(
        value=ValueModel(backbone), truncated="keep", kl_weight=0.0, standardize=False
    )
    bench = Bench(folders["qwen2"], objective, update={"micro_batch_tokens": 20})
    samples = graded(
        bench.sample([5], 2, max_new_tokens=6, threshold=0.04), lambda s: s.index + 0.5
    )
    policy, critic = Plain(bench.policy), Plain(bench.policy)
    # With no shift, a value is one more logit: give the critic's head the value head's row.
    weight = torch.randn(32, generator=torch.Generator().manual_seed(0)) / 8
    objective.value.head.weight.data[0] = critic.model.lm_head.weight.data[0] = weight

    gains, errors = [], []
    for example in objective.prepare(samples, bench.step()):
        sample, reward = example.sample, example.sample.grade.reward
        values = [logits[0] for _, _, logits in critic.scored(sample, example.states)]
        for value, logprob in zip(values, policy.logprobs(sample, example.states), strict=True):
            # With gamma = lambda = 1, every return is the reward.
            gains.append((reward - value.detach()) * (logprob - logprob.detach()).exp())
            errors.append(0.5 * (value - reward) ** 2)
    expected = policy.gradients(-sum(gains) / len(gains))
    from_value = critic.gradients(sum(errors) / len(errors))
    expected["value.head.weight"] = from_value.pop("lm_head.weight")[:1]
    for name, gradient in from_value.items():
        name = name if backbone == "shared" else f"value.body.model.{name}"
        expected[name] = expected.get(name, 0) + gradient

    metrics = bench.train(samples)
    assert metrics["train/value_loss"] == pytest.approx(sum(errors).item() / len(errors), rel=1e-4)
    assert bench.gradients[0].pop("value.head.bias").any()
    assert_same_gradients(bench.gradients[0], expected)


def test_a_refreshed_reference_is_the_policy_of_that_moment(folders):
    objective = PolicyGradient(kl_anchor="reference", refresh_every=2, truncated="keep")
    bench, drifts = Bench(folders["qwen3"], objective), []
    for _ in range(4):
        bench.perturb()
        drifts.append(bench.train(graded(bench.sample([5], 2)))["train/kl"])
    assert [drift > 1e-6 for drift in drifts] == [True, True, False, True]


@pytest.mark.parametrize("top_k", [None, 5])
@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_under_lora_the_teacher_is_the_policy_with_its_adapter_off(folders, family, top_k):
    bench = Bench(folders[family], Distill(top_k=top_k), lora=Lora(rank=2))
    teacher = Plain(bench.policy.plain_copy())
    bench.perturb()
    samples = bench.sample([5, 6])
    examples = bench.objective.prepare(samples, bench.step())
    loss = plain.distill(Plain(bench.policy.plain_copy()), teacher, examples, bench.objective)
    metrics = bench.train(samples)
    assert bench.objective.teacher.model is None
    assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["train/logprob_gap"] < 1e-4
    assert all("lora_" in name for name in bench.gradients[0])


def test_distillation_can_leave_out_the_sampled_stop_token(folders):
    bench = Bench(folders["qwen3"], Distill(states="coupled", score_stop_token=False))
    samples = bench.sample([5], 24, max_new_tokens=40)
    stopped = sum(s.trajectory.stop_reason == "stop_token" for s in samples)
    assert 0 < stopped < len(samples)
    tokens = sum(s.trajectory.length for s in samples)
    assert bench.train(samples)["train/scored_tokens"] == tokens - stopped


def test_the_off_policy_share_picks_rows_that_have_a_response(folders):
    objective = Distill(off_policy_share=0.25)
    step = Bench(folders["qwen3"], objective).step()
    picks = [objective.origins(row(response="x"), step.chance(slot)) for slot in range(400)]
    assert picks.count(("response",)) == pytest.approx(100, abs=30)
    assert objective.origins(row(), 0.0) == ("rollout",)


@pytest.mark.parametrize("old", ["sampler", "recompute"])
def test_a_second_pass_is_measured_against_the_policy_that_sampled(folders, old):
    objective = PolicyGradient(truncated="keep", old_logprobs=old)
    once = Bench(folders["qwen3"], objective, adam(1e-3))
    twice = Bench(folders["qwen3"], objective, adam(1e-3), update={"passes": 2})
    sampler, samples = Plain(once.policy), graded(once.sample([5], 2, max_new_tokens=6))
    examples = objective.prepare(samples, once.step())
    once.train(samples)
    moved = Plain(once.policy)
    loss = plain.policy_gradient(moved, sampler, sampler, examples, objective, 1.0)

    metrics = twice.train(samples)
    assert metrics["train/logprob_gap"] < 1e-5
    assert metrics["train/clip_fraction"] > 0
    assert_same_gradients(twice.gradients[1], moved.gradients(loss))


def test_a_second_pass_finds_the_preference_margin_again(folders):
    bench = Bench(folders["qwen2"], DPO(), adam(1e-3), update={"passes": 2})
    bench.train(bench.references(PAIRS, "chosen", "rejected"))
    first, second = (update.loss for update in bench.updates)
    assert first == pytest.approx(math.log(2))
    assert second < first - 0.05


def test_distillation_on_references(folders):
    bench = Bench(folders["qwen3"], Distill(off_policy_share=1.0, score_stop_token=False))
    teacher, student = Plain(bench.policy), Plain(bench.policy)
    samples = bench.references([row(response="so it is")], "response")
    loss = plain.distill(
        student, teacher, bench.objective.prepare(samples, bench.step()), Distill()
    )
    assert bench.train(samples)["train/off_policy"] == 1
    assert_same_gradients(bench.gradients[0], student.gradients(loss))
