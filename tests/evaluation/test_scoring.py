"""What an evaluation measures, in real runs."""

from dataclasses import replace
from statistics import fmean, stdev

import pytest

from lit_difrl.callbacks import Evaluation
from lit_difrl.errors import UserError
from lit_difrl.sampling import Decoding
from tests.evaluation.helpers import GREEDY, SAMPLED


def texts(score):
    return [sample.trajectory.text for sample in score.samples]


def test_every_set_under_every_decoding(lab):
    told = [
        {"answer": "right", "domain": "math"},
        {"answer": "wrong", "domain": "math"},
        {"answer": "right", "domain": "science"},
        {"answer": "unknown", "domain": "science"},
        {"answer": "crash", "domain": "math"},
        {"answer": "right", "domain": "math", "question": "too long " * 9},
    ]
    sets = {
        "told": lab.source(told, "as_told"),
        "short": lab.source([{"answer": "right"}], "as_told", max_new_tokens=2),
        "chat": lab.source(2),
    }
    decodings = {"slow": Decoding(8, 0.0, "static"), "fast": Decoding(8, 0.0, "dynamic", 0.0)}
    data = {"eval": sets, "max_prompt_tokens": 50}
    run = lab.fit(Evaluation(False), model={"evaluation": decodings}, data=data, max_steps=1)
    (result,) = run.results
    metrics = result.metrics

    assert [(s.set, s.decoding) for s in result.scores] == [(s, d) for s in sets for d in decodings]
    assert all(run.logged[name] == [(1, value)] for name, value in metrics.items())
    expected = {
        "accuracy": 0.5,
        "standard_error": stdev([1, 0, 1, 0]) / 2,
        "accuracy/math": 1 / 3,
        "accuracy/science": 1,
        "samples": 6,
        "ungraded": 1,
        "grader_failures": 1,
        "overlong": 1,
    }
    assert {n: metrics[f"eval/told/fast/{n}"] for n in expected} == pytest.approx(expected)
    assert (metrics["eval/chat/slow/ungraded"], "eval/chat/accuracy" in metrics) == (2, False)
    assert result.monitored == ("eval/accuracy", 0.75, "max")
    assert (metrics["eval/short/slow/length"], metrics["eval/chat/slow/length"]) == (2, 8)
    assert metrics["eval/chat/slow/tokens_per_round"] == 1
    assert metrics["eval/chat/fast/tokens_per_round"] > 2
    assert 0 < sum(s.summary["seconds"] for s in result.scores) < run.values("time/evaluate")[0]
    settings = result.scores[3].settings
    assert [settings[n] for n in ("max_new_tokens", "threshold", "block_size")] == [2, 0, 4]


def test_trouble_is_reported_once(lab, caplog):
    rows = [{"answer": "crash"}, {"answer": "right", "question": "too long " * 9}]
    data = {"eval": {"a": lab.source(rows, "as_told")}, "max_prompt_tokens": 50}
    lab.fit(Evaluation(), data=data, max_steps=1)
    assert caplog.text.count("told to crash") == caplog.text.count("1 samples count as wrong") == 1


def test_several_samples_a_prompt(lab):
    data = {"eval": {"a": lab.source(6, "even_bytes", samples_per_prompt=3)}}
    model = {"evaluation": {"sampled": SAMPLED, "greedy": GREEDY}}
    sampled, greedy = lab.validate(Evaluation(), model=model, data=data).results[0].scores

    right = [sum(text.encode()) % 2 == 0 for text in texts(sampled)]
    groups = [right[start : start + 3] for start in range(0, 18, 3)]
    assert len(set(texts(sampled))) > 12
    assert sampled.summary["avg@3"] == pytest.approx(fmean(right))
    assert sampled.summary["pass@3"] == pytest.approx(fmean(map(any, groups)))
    assert sampled.summary["avg@3"] < sampled.summary["pass@2"] < sampled.summary["pass@3"]
    assert greedy.summary["pass@3"] == pytest.approx(greedy.summary["avg@3"])
    speed, seconds = greedy.summary["tokens_per_second"], greedy.summary["seconds"]
    assert speed * seconds == pytest.approx(greedy.summary["tokens"] / 3)  # those really sampled
    assert [sample.index for sample in greedy.samples] == [0, 1, 2] * 6


def test_a_sets_responses_depend_on_the_seed_and_not_on_the_step_or_other_sets(lab):
    own, model = lab.source(3), {"evaluation": {"sampled": SAMPLED}}
    data = {"eval": {"other": lab.source(2), "own": own}}
    before, after = lab.fit(Evaluation(), model=model, data=data, lr=0.0, max_steps=1).results
    alone = [
        lab.validate(Evaluation(), model=model, data={"eval": {"own": own}}, seed=seed).results[0]
        for seed in (0, 1)
    ]
    assert texts(before.scores[1]) == texts(after.scores[1]) == texts(alone[0].scores[0])
    assert texts(alone[1].scores[0]) != texts(alone[0].scores[0])


def test_thresholds_add_the_first_decoding_at_each(lab):
    model = {"evaluation": {"first": replace(GREEDY, max_new_tokens=8), "second": SAMPLED}}
    run = lab.validate(
        Evaluation(thresholds=[1.0, 0.0]), model=model, data={"eval": {"a": lab.source(2)}}
    )
    first, _, never, always = run.results[0].scores
    assert (never.decoding, always.decoding) == ("dynamic-1", "dynamic-0")
    assert texts(never) == texts(first)
    assert always.summary["tokens_per_round"] > 2 * never.summary["tokens_per_round"]


def test_another_metric_can_be_monitored(lab):
    data = {"eval": {"a": lab.source(1)}}
    run = lab.fit(Evaluation(False, "eval/a/greedy/length", "min"), data=data, max_steps=1)
    assert run.results[0].monitored == ("eval/a/greedy/length", 4, "min")


def test_a_monitored_metric_with_no_value_is_reported(lab, caplog):
    data = {"eval": {"a": lab.source(1)}}
    run = lab.fit(Evaluation(False, "eval/accuracy"), data=data, max_steps=1)
    assert run.results[0].monitored is None
    assert "eval/accuracy has no value" in caplog.text


@pytest.mark.parametrize(
    ("options", "decodings", "cause"),
    [
        ({"monitor": "eval/a/gredy/accuracy"}, None, "nearest are eval/a/greedy/accuracy"),
        ({"monitor": "eval/loss"}, None, "no evaluation gives 'eval/loss'"),
        ({"thresholds": [90]}, None, "between 0 and 1"),
        ({}, {}, "name a decoding"),
        ({}, {"a/b": GREEDY}, "cannot hold /"),
        ({}, {"long": Decoding(5000)}, "model.evaluation.long: max_new_tokens"),
    ],
)
def test_impossible_settings_are_refused(lab, options, decodings, cause):
    with pytest.raises(UserError, match=cause):
        data = {"eval": {"a": lab.source(1)}}
        lab.fit(Evaluation(**options), model={"evaluation": decodings}, data=data, max_steps=1)
