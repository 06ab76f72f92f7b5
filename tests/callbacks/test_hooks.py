"""What a callback sees inside a step, and what it can change."""

from dataclasses import replace

from lightning.pytorch.callbacks import EarlyStopping

from lit_difrl.callbacks import Evaluation, StepCallback
from lit_difrl.objectives import PolicyGradient
from lit_difrl.training.update import UpdateConfig
from lit_difrl.types import Grade
from tests.evaluation.helpers import SaveAt


class Diary(StepCallback):
    def __init__(self):
        self.entries = []

    def on_rollout_end(self, trainer, module, samples):
        self.entries.append(("rollout", [sample.reward for sample in samples]))

    def on_grading_end(self, trainer, module, samples):
        self.entries.append(("grading", [sample.reward for sample in samples]))

    def on_update_end(self, trainer, module, update):
        self.entries.append(("update", update.index, update.count))

    def on_evaluation_end(self, trainer, module, result):
        self.entries.append(("evaluation", result.step))

    def on_data_epoch_end(self, trainer, module, batch):
        self.entries.append(("epoch", batch.step))

    def state_dict(self):
        return {"entries": list(self.entries)}

    def load_state_dict(self, state_dict):
        self.entries = state_dict["entries"]


def test_hooks_come_in_order_and_their_state_resumes(lab):
    rows = lab.source([{"answer": "right"}] * 3, "as_told")
    settings = {
        "model": {"update": UpdateConfig(sequences=1)},
        "data": {"train": [rows], "eval": {"a": lab.source(1)}},
        "max_steps": 2,
    }
    diary, path = Diary(), lab.folder / "one.ckpt"
    lab.fit(Evaluation(), diary, SaveAt(1, path), **settings)
    step = [("rollout", [None, None]), ("grading", [1, 1]), ("update", 0, 2), ("update", 1, 2)]
    assert diary.entries == [("evaluation", 0), *step, *step, ("epoch", 2), ("evaluation", 2)]

    resumed = Diary()
    lab.fit(Evaluation(), resumed, ckpt_path=path, **settings)
    assert resumed.entries == diary.entries


def test_a_changed_setting_holds_from_then_on(lab):
    class Lengthen(StepCallback):
        def on_grading_end(self, trainer, module, samples):
            module.update.passes += 1
            module.rollout.max_new_tokens += 4
            module.record({"own/longest": max(s.trajectory.length for s in samples)})

    run = lab.fit(Lengthen(), max_steps=2)
    assert run.values("train/updates") == [2, 3]
    assert run.logged["own/longest"] == [(1, 4), (2, 8)]


def test_a_dropped_sample_is_not_graded_and_leaves_no_trace_in_the_weights(lab):
    class DropLast(StepCallback):
        def on_rollout_end(self, trainer, module, samples):
            samples[-1].dropped = True

    rows = lab.source([{"answer": "right"}, {"answer": "right"}, {"answer": "crash"}], "as_told")
    data = {"train": [rows], "ordered_epochs": 1}
    dropped = lab.fit(DropLast(), data=data | {"prompts_per_step": 3}, max_steps=1)
    assert [dropped.values(f"rollout/{n}") for n in ("dropped", "grader_failures")] == [[1], [0]]
    assert dropped.has_weights_of(lab.fit(data=data, max_steps=1))


def test_a_step_with_every_sample_dropped_is_survived(lab):
    class DropAll(StepCallback):
        def on_grading_end(self, trainer, module, samples):
            for sample in samples:
                sample.dropped = trainer.global_step == 0

    run = lab.fit(DropAll(), max_steps=2)
    assert (run.values("train/updates"), run.steps("train/loss")) == ([0, 1], [2])


def test_a_replaced_grade_is_what_the_objective_learns_from(lab):
    class PayFirst(StepCallback):
        def on_grading_end(self, trainer, module, samples):
            for sample in samples:
                if trainer.global_step and sample.index == 0:
                    sample.grade = replace(sample.grade, reward=1.0)
                assert sample.grade != Grade()

    model = {"objective": PolicyGradient(truncated="keep"), "samples_per_prompt": 2}
    data = {"train": [lab.source([{"answer": "wrong"}] * 2, "as_told")]}
    run = lab.fit(PayFirst(), model=model, data=data, max_steps=2)
    assert (run.values("rollout/reward"), run.values("train/updates")) == ([0, 0.5], [0, 1])


def test_a_stop_finishes_the_step_and_evaluates_it(lab):
    class Stop(StepCallback):
        def on_rollout_end(self, trainer, module, samples):
            trainer.should_stop = trainer.global_step == 1

    data = {"eval": {"a": lab.source(1)}}
    run = lab.fit(Evaluation(), Stop(), data=data, max_steps=9, val_check_interval=5)
    assert (run.steps("train/loss"), [result.step for result in run.results]) == ([1, 2], [0, 2])


def test_lightnings_early_stopping_sees_the_evaluations(lab):
    data = {"eval": {"a": lab.source([{"answer": "right"}], "as_told")}}
    stopping = EarlyStopping("eval/accuracy", patience=2, mode="max")
    run = lab.fit(Evaluation(), stopping, data=data, max_steps=9, val_check_interval=2)
    assert (run.trainer.global_step, [result.step for result in run.results]) == (4, [0, 2, 4])
