"""Hours, tokens and FLOPs, and the budget."""

import time
from itertools import accumulate

import pytest

from lit_difrl.callbacks import Cost, Evaluation, StepCallback
from lit_difrl.errors import UserError
from tests.evaluation.helpers import SaveAt


class Spend(StepCallback):
    """Puts an hour on the bill in each step, so that no test depends on the machine's speed."""

    def __init__(self, cost):
        self.cost = cost

    def on_rollout_end(self, trainer, module, samples):
        self.cost.totals["device_hours"] += 1


class SlowEvaluation(StepCallback):
    def on_validation_batch_start(self, *_):
        time.sleep(0.2)


def test_tokens_flops_and_hours_with_evaluation_apart(lab):
    began = time.monotonic()
    data = {"eval": {"a": lab.source(3)}}
    run = lab.fit(Cost(), Evaluation(), SlowEvaluation(), data=data, max_steps=2)
    seconds = time.monotonic() - began

    cost = {name: dict(run.logged[name]) for name in run.logged if name.startswith("cost/")}
    sampled = [0, *accumulate(run.values("rollout/tokens"))]
    assert list(cost["cost/sampled_tokens"].values()) == sampled
    before, after = run.values("eval/a/greedy/tokens")
    assert cost["cost/eval_sampled_tokens"] == {0: before, 1: before, 2: before + after}

    last = {name.removeprefix("cost/"): values[2] for name, values in cost.items()}
    # Per layer: q, o, k and v; the MLP; four norms. Then the head.
    weights = 2 * (2 * 32 * 64 + 2 * 32 * 32 + 3 * 32 * 64 + 2 * 32 + 2 * 16) + 264 * 32
    assert min(last["forward_tokens"], last["trained_tokens"]) > last["sampled_tokens"]
    assert last["flops"] == weights * (2 * last["forward_tokens"] + 6 * last["trained_tokens"])
    assert last["eval_flops"] == weights * 2 * last["eval_forward_tokens"] > 0

    stepping = sum(sum(run.values(f"time/{phase}")) for phase in ("rollout", "grade", "update"))
    training, evaluating = 3600 * last["device_hours"], 3600 * last["eval_device_hours"]
    assert training > stepping and evaluating > 0.4 and training + evaluating < seconds
    assert last["gpu_hours"] == last["eval_gpu_hours"] == 0


def test_totals_go_on_after_a_resume(lab):
    cost, path = Cost(), lab.folder / "two.ckpt"
    whole = lab.fit(cost, Spend(cost), SaveAt(2, path), max_steps=3)
    resumed = lab.fit(Cost(), max_steps=3, ckpt_path=path)
    for name in ("flops", "sampled_tokens", "trained_tokens"):
        assert resumed.logged[f"cost/{name}"] == whole.logged[f"cost/{name}"][2:]
    assert 2 < resumed.values("cost/device_hours")[0] < 2.5


def test_the_budget_stops_the_run_with_an_evaluation_and_holds_on_resume(lab, caplog):
    path, data = lab.folder / "last.ckpt", {"eval": {"a": lab.source(1)}}

    def fit(budget, *callbacks, **settings):
        cost, evaluation = Cost(budget), Evaluation(before_training=False)
        return lab.fit(
            cost, evaluation, Spend(cost), *callbacks, data=data, max_steps=9, **settings
        )

    run = fit(1.9, SaveAt(2, path, after_evaluation=True))
    assert (run.steps("train/loss"), [r.step for r in run.results]) == ([1, 2], [2])
    assert caplog.text.count("cost.max_gpu_hours is 1.9") == 1

    spent = fit(1.9, ckpt_path=path)
    assert (spent.trainer.global_step, spent.results) == (2, [])
    assert fit(3.9, ckpt_path=path).steps("train/loss") == [3, 4]


def test_an_open_ended_run_goes_on_through_epochs_until_the_budget_is_spent(lab):
    cost = Cost(4.9)
    data = {"train": [lab.source(2)], "prompts_per_step": 2}
    run = lab.fit(cost, Spend(cost), data=data, max_steps=-1, max_epochs=-1)
    assert run.steps("train/loss") == [1, 2, 3, 4, 5]


def test_evaluation_counts_against_the_budget(lab):
    class SpendOnEvaluation(StepCallback):
        def on_validation_start(self, *_):
            cost.totals["eval_device_hours"] += 1

    cost, data = Cost(1.9), {"eval": {"a": lab.source(1)}}
    callbacks = cost, Evaluation(), SpendOnEvaluation()
    run = lab.fit(*callbacks, data=data, max_steps=9, val_check_interval=2)
    assert (run.trainer.global_step, [result.step for result in run.results]) == (2, [0, 2])


def test_a_budget_that_is_spent_before_training_still_allows_one_step(lab):
    run = lab.fit(Cost(1e-9), Evaluation(), data={"eval": {"a": lab.source(1)}}, max_steps=9)
    assert run.steps("train/loss") == [1]


@pytest.mark.parametrize("budget", [0, -1, float("nan")])
def test_an_impossible_budget_is_refused(budget):
    with pytest.raises(UserError, match="max_gpu_hours"):
        Cost(budget)
