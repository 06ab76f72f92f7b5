"""Continual training: a second stage that undoes the first."""

import json

from lit_difrl.callbacks import Evaluation
from lit_difrl.data.source import Stage
from lit_difrl.objectives import SFT
from tests.evaluation.helpers import SaveAt


def test_the_matrix_shows_forgetting_and_survives_a_resume(lab, capsys):
    def rows(letter):
        records = [{"answer": letter, "response": letter * 12}] * 2
        return lab.source(records, "only_the_answer")

    stages = [Stage("first", [rows("a")], steps=5), Stage("second", [rows("b")], epochs=7)]
    data = {"stages": stages, "eval": {"a": rows("a"), "b": rows("b")}}

    def fit(*callbacks, **settings):
        settings |= {"model": {"objective": SFT()}, "data": data, "val_check_interval": 8}
        return lab.fit(Evaluation(), *callbacks, lr=3e-2, **settings)

    # The first save falls between the stage's last update and its evaluation.
    paths = [lab.folder / "five.ckpt", lab.folder / "eight.ckpt"]
    run = fit(SaveAt(5, paths[0]), SaveAt(8, paths[1], after_evaluation=True))
    evaluated = [(result.step, result.stage) for result in run.results]
    assert evaluated == [(0, None), (5, "first"), (8, "second"), (12, "second")]

    file = lab.folder / "run" / "stages.json"
    saved = json.loads(file.read_text())
    assert [(row["stage"], row["step"], row["accuracy"]) for row in saved["stages"]] == [
        (None, 0, {"a": 0, "b": 0}),
        ("first", 5, {"a": 1, "b": 0}),
        ("second", 12, {"a": 0, "b": 1}),
    ]
    assert saved["forgetting"]["accuracy"] == {"a": 1, "b": 0}
    assert saved["forgetting"]["loss"]["a"] > saved["forgetting"]["loss"]["b"] == 0
    assert run.logged["forgetting/accuracy"] == [(0, 0), (5, 0), (12, 0.5)]
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["first", "5", "1.000", "0.000"] in lines
    assert ["(forgetting)", "1.000", "0.000"] in lines

    for path in paths:
        file.unlink()
        assert fit(ckpt_path=path).has_weights_of(run)
        assert json.loads(file.read_text()) == saved


def test_a_step_limit_that_cuts_the_stages_short_is_reported(lab, caplog):
    data = {"stages": [Stage("only", [lab.source(2)], steps=2)]}
    assert lab.fit(Evaluation(), data=data, max_steps=1).steps("train/loss") == [1]
    assert "data.stages end at step 2, so the run stops short" in caplog.text
