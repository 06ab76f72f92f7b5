"""When a run evaluates."""

import pytest

from lit_difrl.callbacks import Evaluation
from lit_difrl.policy import PolicyConfig
from tests.evaluation.helpers import SaveAt


@pytest.mark.parametrize(
    ("before", "limits", "steps"),
    [
        (True, {"max_steps": 5, "val_check_interval": 2}, [0, 2, 4, 5]),
        (False, {"max_steps": 4, "val_check_interval": 2}, [2, 4]),
        (True, {"max_steps": 2, "val_check_interval": 10}, [0, 2]),
        # An epoch is four steps.
        (False, {"max_epochs": 2, "val_check_interval": 0.5}, [2, 4, 6, 8]),
        (False, {"max_steps": 5}, [4, 5]),
        (True, {"max_steps": 2, "limit_val_batches": 0}, []),
    ],
)
def test_each_due_step_is_evaluated_once(lab, before, limits, steps):
    data = {"train": [lab.source(4)], "eval": {"a": lab.source(1)}, "prompts_per_step": 1}
    run = lab.fit(Evaluation(before), data=data, **limits)
    assert [result.step for result in run.results] == run.steps("eval/a/greedy/length") == steps


def test_a_run_with_no_set_trains_and_evaluates_nothing(lab):
    run = lab.fit(Evaluation(), max_steps=2, val_check_interval=1)
    assert (run.steps("train/loss"), run.results) == ([1, 2], [])
    assert not [name for name in run.logged if name.startswith("eval/")]


@pytest.mark.parametrize(
    ("saved", "after_evaluation", "steps"),
    [(1, False, [2, 3]), (2, False, [2, 3]), (2, True, [3]), (3, False, [3]), (3, True, [])],
)
def test_a_resume_neither_repeats_nor_skips_an_evaluation(lab, saved, after_evaluation, steps):
    path = lab.folder / "saved.ckpt"
    settings = {"data": {"eval": {"a": lab.source(1)}}, "max_steps": 3, "val_check_interval": 2}
    lab.fit(Evaluation(), SaveAt(saved, path, after_evaluation), **settings)
    resumed = lab.fit(Evaluation(), ckpt_path=path, **settings)
    assert resumed.steps("eval/a/greedy/length") == steps


def test_evaluating_changes_nothing_in_training(lab):
    model = {"policy": PolicyConfig(str(lab.model), gradient_checkpointing=True)}
    data = {"eval": {"a": lab.source(2)}}
    evaluated = lab.fit(Evaluation(), model=model, data=data, max_steps=2, val_check_interval=1)
    assert evaluated.has_weights_of(lab.fit(model=model, max_steps=2))
    assert all(part.training for part in evaluated.module.policy.modules())
