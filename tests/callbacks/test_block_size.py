"""The schedule of the block size, in real runs."""

import json
from dataclasses import asdict

import pytest

import lit_difrl
from lit_difrl.callbacks import Evaluation, Schedules, StepCallback
from lit_difrl.errors import Interrupted, UserError
from lit_difrl.objectives import DPO
from lit_difrl.policy import Lora, PolicyConfig
from lit_difrl.report.run import best_point
from lit_difrl.runs.files import read_metrics
from lit_difrl.runs.trained import load_trained
from lit_difrl.sampling import Decoding
from lit_difrl.schedules import Ramp
from tests import runs
from tests.evaluation.helpers import SaveAt

WIDEN = Ramp(1, 4, hold_steps=1, ramp_steps=3)
"""Step n is at size n."""


def shifted(lab, lora=None, **settings):
    return {"policy": PolicyConfig(str(lab.model), shift=True, lora=lora), **settings}


def scored_sizes(run, model="policy"):
    return [s.settings["block_size"] for r in run.results for s in r.scores if s.model == model]


@pytest.mark.parametrize("lora", [None, Lora(rank=2)])
def test_a_run_starts_as_its_teacher_and_widens(lab, lora):
    model = shifted(lab, lora, rollout=Decoding(12, threshold=0.0))
    data = {"eval": {"rows": lab.source(2)}}
    schedules = Schedules(block_size=WIDEN)
    run = lab.fit(
        schedules, Evaluation(), model=model, data=data, max_steps=4, val_check_interval=1
    )
    assert run.values("schedule/block_size") == [1, 2, 3, 4]
    assert scored_sizes(run) == [1, 1, 2, 3, 4]
    first, *later = run.values("train/loss")
    assert abs(first) < 1e-6 < 1e-4 < min(later)
    # At a threshold of 0, a round reveals a whole block.
    for size, speed in enumerate(run.values("rollout/tokens_per_round"), 1):
        assert size - 1 <= speed <= size
        assert run.steps(f"train/loss_by_masks/{size}")[0] == size
    assert max(run.values("train/logprob_gap")) < 1e-4
    assert model["policy"].block_size is None


def test_the_starting_model_is_scored_at_the_start_and_lengths_fit_the_end(lab):
    schedules = Schedules(Ramp(1, 13), block_size=Ramp(1, 6))
    data = {"eval": {"rows": lab.source(1)}}
    run = lab.fit(
        schedules, Evaluation(), model=shifted(lab), data=data, max_steps=2, val_check_interval=1
    )
    assert scored_sizes(run) == [1, 4, 6]
    assert run.values("schedule/length") == [6, 12]


def test_the_reference_answers_at_the_current_size(lab):
    pairs = lab.source([{"chosen": "good", "rejected": "bad"}] * 2)
    model, data = shifted(lab, objective=DPO()), {"train": [pairs], "eval": {"pairs": pairs}}
    schedules = Schedules(block_size=WIDEN)
    run = lab.fit(
        schedules, Evaluation(), model=model, data=data, lr=0.0, max_steps=3, val_check_interval=1
    )
    assert scored_sizes(run, "reference") == [1, 1, 2, 3]
    assert run.values("eval/margin") == pytest.approx([0] * 4, abs=1e-5)


def test_saved_models_keep_their_size_and_a_resume_is_exact(tmp_path):
    settings = {"trainer.val_check_interval": 1, "checkpoints.keep": None}
    run = runs.Run(tmp_path, settings | {"model.rollout.max_new_tokens": 4})
    other = tmp_path / "other"
    widen = "--config", "widen", "--schedules.block_size", "{hold_steps: 1, curve: linear}"
    run.fit(*widen, "--trainer.default_root_dir", other)
    assert run.column("schedule/block_size", other) == {1: 1, 2: 2, 3: 3, 4: 4}

    run.fit(*widen, "--stopping.at_step", 1)
    assert [lit_difrl.load(run.folder / m).policy.block_size for m in ("best", "final")] == [1, 1]
    run.fit("--config", run.folder / "config.yaml", "--ckpt_path=last", "--stopping.at_step=null")
    runs.assert_same_run(run, run.folder, other)
    assert [lit_difrl.load(run.folder / m).policy.block_size for m in ("best", "final")] == [4, 4]

    checkpoint, exported = run.folder / "checkpoints/step-000002.ckpt", tmp_path / "exported"
    assert runs.lit_difrl("export", checkpoint, exported)[0] == 0
    assert "saved with" not in run.validate("--config", "widen", "--ckpt_path", checkpoint)
    run.validate("--config", "widen", "--model.policy.name", exported)
    # The folder is named after the weights and the settings, so the two share it.
    (results,) = run.folder.glob("validate/*/results.json")
    (score,) = json.loads(results.read_text())["scores"]
    assert (score["settings"]["block_size"], score["settings"]["shift"]) == (2, True)


class Worsening(StepCallback):
    """Each evaluation scores less than the last."""

    def on_evaluation_end(self, trainer, module, result):
        object.__setattr__(result, "monitored", ("eval/accuracy", -result.step, "max"))


class InterruptStep3(StepCallback):
    def on_rollout_end(self, trainer, module, samples):
        if trainer.global_step == 2:
            raise Interrupted


def run_with(callback, tmp_path, ramp, interval, *options):
    callbacks = [{"class_path": f"{__name__}.{callback.__name__}"}]
    settings = {"schedules.block_size": asdict(ramp), "trainer.val_check_interval": interval}
    run = runs.Run(tmp_path, settings | {"trainer.callbacks": callbacks})
    run.fit(*options)
    return run


def test_best_is_the_best_at_the_latest_size(tmp_path):
    run = run_with(Worsening, tmp_path, Ramp(1, 2, hold_steps=2, ramp_steps=1), interval=1)
    best = json.loads((run.folder / "best/best.json").read_text())
    assert (best["step"], best["block_size"]) == (3, 2)


def test_patience_starts_anew_at_each_size(tmp_path):
    run = run_with(Worsening, tmp_path, Ramp(1, 4), 1, "--stopping.patience", 2)
    assert list(run.column("train/loss")) == [1, 2, 3, 4]


def test_the_reported_best_is_at_the_latest_size(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,schedule/block_size\n0,\n1,1\n2,2\n3,2\n")
    points = [(0, 0.9), (1, 0.8), (2, 0.5), (3, 0.4)]
    assert best_point(points, "max", read_metrics(tmp_path)) == (2, 0.5)


def test_an_interrupted_run_saves_the_size_of_its_last_whole_step(tmp_path):
    run = run_with(InterruptStep3, tmp_path, WIDEN, interval=4)
    policy, path = load_trained(str(run.folder))
    assert (path.name, policy.block_size) == ("step-000002.ckpt", 2)


def test_without_the_schedule_validate_takes_the_size_of_its_config(lab):
    path = lab.folder / "one.ckpt"
    lab.fit(Schedules(Ramp(4, 8)), SaveAt(1, path), max_steps=1)
    model = {"policy": PolicyConfig(str(lab.model), block_size=2)}
    run = lab.validate(model=model, data={"eval": {"rows": lab.source(1)}}, ckpt_path=path)
    assert scored_sizes(run) == [2]


@pytest.mark.parametrize(
    ("schedules", "model", "cause"),
    [
        ({"block_size": Ramp(0, 4)}, {}, "block_size: start and end must be at least 1"),
        ({"block_size": Ramp(1, 4096)}, {}, "context of 2048"),
        ({"block_size": Ramp(1, 4, hold_steps=9)}, {}, "leaves none of the run's 9 steps"),
        ({"settings": {"policy.block_size": WIDEN}}, {}, "follows schedules.block_size"),
        ({}, {"rollout": Decoding(4, steps_per_block=2)}, r"\(2\) .*block_size 1 at the start"),
        ({}, {"evaluation": {"two": Decoding(4, steps_per_block=2)}}, "evaluation.two: steps_per"),
        ({}, {"rollout": Decoding(4, block_size=4)}, "differs .*block_size 1 at the start"),
        ({}, {"rollout": Decoding(4, block_size=1)}, "differs .*block_size 2 at step 2"),
        (
            {
                "block_size": Ramp(1, 4, "cos"),
                "settings": {"rollout.steps_per_block": Ramp(1, 4, "sin")},
            },
            {},
            r"steps_per_block \(3\) .*at step 3",
        ),
    ],
)
def test_a_conflict_is_refused_before_training(lab, schedules, model, cause):
    with pytest.raises(UserError, match=cause):
        lab.fit(Schedules(**{"block_size": WIDEN} | schedules), model=model, max_steps=9)
