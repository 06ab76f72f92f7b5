"""`validate` keeps its responses as they finish, and picks up after an interruption."""

import json

import pytest

from lit_difrl.callbacks import Evaluation
from lit_difrl.errors import Interrupted, UserError
from lit_difrl.policy import PolicyConfig
from lit_difrl.runs.journal import Journal
from lit_difrl.sampling import Decoding, EngineConfig
from lit_difrl.training.ranks import Ranks
from tests.evaluation.helpers import SAMPLED, Interrupt, read_lines, untimed, write_lines
from tests.tiny import tiny_model


@pytest.fixture
def validate(lab):
    rows = lab.source(4, "even_bytes", samples_per_prompt=2)

    def run(*callbacks, model=(), source=rows, **settings):
        engine = EngineConfig(max_active=1 if callbacks else 8)  # one at a time, to interrupt
        own = {"evaluation": {"sampled": SAMPLED}, "engine": engine}
        data = {"eval": {"a": source}}
        return lab.validate(
            Evaluation(), *callbacks, model=own | dict(model), data=data, **settings
        )

    return run


def interrupted(validate, lab):
    with pytest.raises(Interrupted):
        validate(Interrupt())
    (file,) = lab.folder.glob("run/validate/*/*")
    return file


def test_only_the_missing_responses_are_sampled_and_the_result_is_the_same(lab, validate):
    whole = validate(default_root_dir=lab.folder / "whole")
    file = interrupted(validate, lab)
    lines = file.read_text().splitlines(keepends=True)
    kept = sum(line["tokens"] for line in read_lines(file)[1:])
    file.write_text("".join(["{damaged\n", *lines[1:], lines[0][:40]]))

    resumed = validate()
    assert resumed.module.work["sampled"] == whole.module.work["sampled"] - kept
    assert sorted(path.name for path in file.parent.iterdir()) == ["results.json", "samples.jsonl"]
    folders = file.parent, next(lab.folder.glob("whole/*/*"))
    ours, theirs = (json.loads((folder / "results.json").read_text()) for folder in folders)
    assert untimed(ours) == untimed(theirs)
    assert len({(folder / "samples.jsonl").read_text() for folder in folders}) == 1


def test_the_time_of_an_earlier_attempt_counts(lab, validate):
    file = interrupted(validate, lab)
    lines = read_lines(file)
    assert 0 < lines[0]["clock"] < lines[1]["clock"] < lines[2]["clock"]
    write_lines(file, [line | {"clock": 1e6 * n} for n, line in enumerate(lines, 1)])
    (score,) = validate().results[0].scores
    assert 3e6 < score.summary["seconds"] < 4e6
    assert score.summary["tokens_per_second"] == score.summary["tokens"] / score.summary["seconds"]


def test_a_journal_from_before_drafting_is_picked_up_and_claims_no_time(lab, validate):
    whole = validate(default_root_dir=lab.folder / "whole")
    file = interrupted(validate, lab)
    lines = read_lines(file)
    for line in lines:
        del line["clock"], line["forwards"], line["trajectory"]["forwards"]
    write_lines(file, lines)
    settings = {
        **{"max_new_tokens": 4, "temperature": 1.0, "unmasking": "static", "threshold": 0.9},
        **{"entropy_bound": 0.5, "steps_per_block": 4, "top_k": None, "top_p": 1.0, "stop": []},
        **{"block_size": 4, "shift": False, "dtype": "float32", "samples_per_prompt": 2, "seed": 0},
    }
    data, then = whole.module.data, Journal(lab.folder / "then")
    rows = [("a", data.eval_sets[0].fingerprint, [0, 1, 2, 3])]
    decided_by = [rows, data.max_prompt_tokens, [(("a", "sampled"), settings)]]
    then.open(whole.module.policy, decided_by, Ranks())
    assert then.folder.name == file.parent.name

    resumed, kept = validate(), sum(line["tokens"] for line in lines)
    assert resumed.module.work["sampled"] == whole.module.work["sampled"] - kept
    (ours,), (theirs,) = resumed.results[0].scores, whole.results[0].scores
    assert [s.trajectory.text for s in ours.samples] == [s.trajectory.text for s in theirs.samples]
    assert theirs.summary.keys() - ours.summary.keys() == {"seconds", "tokens_per_second"}


def test_other_weights_rows_or_settings_never_meet_those_responses(lab, validate):
    file = interrupted(validate, lab)
    changes = [
        {"model": {"policy": PolicyConfig(str(tiny_model(lab.folder / "other", seed=1)))}},
        {"model": {"policy": PolicyConfig(str(lab.model), shift=True)}},
        {"model": {"evaluation": {"sampled": Decoding(4, 0.5, "static")}}},
        {"source": lab.source(4, samples_per_prompt=2)},
        {"seed": 1},
    ]
    for change in changes:
        run = validate(**change)
        assert run.module.work["sampled"] == run.results[0].metrics["eval/a/sampled/tokens"]
    assert len(list(lab.folder.glob("run/validate/*/results.json"))) == len(changes)
    assert len(read_lines(file)) == 3


def test_a_failed_write_names_its_cause_and_loses_no_response(lab, validate):
    blocked = interrupted(validate, lab).with_name("results.json")
    blocked.mkdir()
    with pytest.raises(UserError, match="cannot write to .*: Is a directory"):
        validate()
    blocked.rmdir()
    assert validate().module.work["sampled"] == 0


def test_nothing_to_validate_is_an_error(lab):
    with pytest.raises(UserError, match="data.eval is empty"):
        lab.validate(Evaluation())
