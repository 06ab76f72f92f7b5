import json

import pytest
from safetensors.torch import load_file

from tests.resume.faults import FullDisk, Scores, option
from tests.runs import Run, assert_same_run

LAST = ("--ckpt_path", "last")


def steps(run):
    return [int(name.removeprefix("step-").removesuffix(".ckpt")) for name in run.checkpoints()]


@pytest.mark.parametrize(
    ("settings", "saved"),
    [
        ({"every_n_steps": 2, "keep": None}, [2, 4, 6]),
        ({"every_n_steps": 99, "every_epoch": True, "keep": None}, [3, 5, 6]),
        ({"every_n_steps": 99, "every_n_minutes": 1e-9}, [5, 6]),
        ({"keep": 3}, [4, 6]),
    ],
)
def test_when_checkpoints_are_saved_and_which_are_kept(tmp_path, settings, saved):
    three_updates = {"model.update.passes": 3, "model.update.sequences": None}
    short = {"model.rollout.max_new_tokens": 2, "trainer.val_check_interval": 4}
    run = Run(tmp_path, {"trainer.max_steps": 6, "checkpoints": settings} | three_updates | short)
    run.fit()
    assert steps(run) == saved


def test_best_keeps_the_best_weights_and_patience_counts_across_a_resume(tmp_path):
    settings = {"trainer.val_check_interval": 1, "trainer.max_steps": 9, "stopping.patience": 2}
    run = Run(tmp_path, settings | {"checkpoints.snapshot_every_n_steps": 1})
    scores = option(Scores, values=[0, 0.2, 0.8, 0.4, 0.5, 0.9])
    run.fit(scores, "--stopping.at_step", 3)
    output = run.fit(scores, *LAST)

    assert "step 4: eval/accuracy has not improved in 2 evaluations" in output
    best = json.loads((run.folder / "best/best.json").read_text())
    assert (best["step"], best["value"]) == (2, 0.8)
    assert best["scores"][0]["settings"]["temperature"] == 0
    for step in (2, 4):
        snapshot = load_file(run.folder / f"snapshots/step-{step:06d}/model.safetensors")
        for model, its_step in (("best", 2), ("final", 4)):
            same = all(w.equal(snapshot[name]) for name, w in run.weights(model).items())
            assert same == (step == its_step)
    assert steps(run) == [3, 4]


def test_scores_of_zero_still_give_a_best(unbroken):
    best = json.loads((unbroken.folder / "best/best.json").read_text())
    assert (best["step"], best["accuracy"]) == (6, 0)


def test_a_full_disk_in_a_save_ends_the_run_and_spoils_nothing(killed, unbroken):
    size = (killed.folder / "checkpoints/step-000003.ckpt").stat().st_size // 2
    with killed.start("fit", *LAST, option(FullDisk, size=size, start=5)) as job:
        assert job.wait() == 2
    assert "error: Cannot save" in job.output and "step-000005.ckpt: File too large" in job.output
    assert "Traceback" not in job.output
    assert steps(killed) == [2, 3, 4]

    killed.fit(*LAST)
    assert_same_run(killed, killed.folder, unbroken.folder)


def test_logs_that_cannot_be_written_never_end_training(run, unbroken):
    quiet = ("--checkpoints.every_n_steps", 99, "--trainer.val_check_interval", 99)
    with run.start("fit", *quiet, option(FullDisk, size=1, start=2, end=5)) as job:
        assert job.wait() == 0, job.output
    assert run.column("train/loss") == unbroken.column("train/loss")
    assert len(run.rows()) == 7
