"""A run that ends with a comparison."""

import json
import os
import re
import shlex
import signal

import pytest

from lit_difrl.callbacks import StepCallback
from tests.runs import Run, lit_difrl

UNTIMED = ("model", "decoding", "prompts", "accuracy", "identical", "tokens", "forwards")


def listed(*others, **settings):
    comparison = {"class_path": "lit_difrl.callbacks.Comparison", "init_args": settings}
    before = [{"class_path": f"{__name__}.{other}"} for other in others]
    return {"trainer.callbacks": [*before, comparison], "trainer.max_steps": 1}


def commands(output):
    found = re.findall(r"^(Try|Compare|Resume)  +(.*)$", output, re.M)
    return {label: shlex.split(line) for label, line in found}


@pytest.fixture(autouse=True)
def inside_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_last_lines_are_the_table_of_the_final_model_and_commands_that_work(tmp_path):
    run = Run(tmp_path, listed(prompts=2, max_new_tokens=6, against=["model"]))
    output = run.fit()
    *_, title, _, _, teacher, student, _, first, second = output.splitlines()
    assert title == "2 prompts of sums, 1 at a time" and "Finished at step 1" in output
    assert [line.split()[0] for line in (teacher, student, first, second)] == [
        *("model", "run/final", "Try", "Compare")
    ]
    assert output.count("\nTry ") == 1

    saved = json.loads((run.folder / "comparison.json").read_text())
    assert (saved["version"], saved["step"], saved["set"]) == (1, 1, "sums")
    words = commands(output)["Compare"]
    options = ["--data={source: eval.jsonl, graders: [exact]}", "--limit=2", "--max_new_tokens=6"]
    printed = lit_difrl(*words[words.index("compare") :], *options, "--json")[1]
    for row, line in zip(saved["rows"], printed.splitlines(), strict=True):
        assert [row[key] for key in UNTIMED] == [json.loads(line)[key] for key in UNTIMED]

    # The table of an earlier step does not describe a later model.
    later = run.fit("--ckpt_path=last", "--trainer.max_steps=2", "--trainer.callbacks=[]")
    assert "Speed-up" not in later and commands(later).keys() == {"Try"}


class SignalInTraining(StepCallback):
    def on_train_batch_start(self, trainer, module, batch, index):
        os.kill(os.getpid(), signal.SIGTERM)


class SignalAtTheEnd(StepCallback):
    def on_fit_end(self, trainer, module):
        os.kill(os.getpid(), signal.SIGTERM)


class BlockTheFile(StepCallback):
    def on_fit_end(self, trainer, module):
        os.mkdir(f"{trainer.default_root_dir}/comparison.json")


@pytest.mark.parametrize(
    ("other", "code", "message"),
    [
        ("SignalInTraining", 143, "Stopping on SIGTERM"),
        ("SignalAtTheEnd", 0, "The comparison was abandoned"),
        ("BlockTheFile", 0, "The comparison failed, but the model is saved"),
    ],
)
def test_a_signal_or_a_failure_leaves_the_usual_ending(tmp_path, other, code, message):
    run = Run(tmp_path, listed(other, max_new_tokens=2))
    with run.start("fit") as job:
        assert job.wait() == code and message in job.output, job.output
        assert "Speed-up" not in job.output and commands(job.output).keys() >= {"Try"}
    assert not (run.folder / "comparison.json").is_file()


def test_bad_settings_are_refused_before_training(run):
    option = "--trainer.callbacks+={class_path: lit_difrl.callbacks.Comparison, init_args: {%s}}"
    assert "prompts must be at least 1" in run.refused("fit", option % "prompts: 0")
    assert "nowhere" in run.refused("fit", option % "against: [./nowhere]")
    assert not run.folder.exists()
