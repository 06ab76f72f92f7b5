"""An evaluation's figures, against values worked out by hand."""

import json
from dataclasses import replace
from itertools import combinations
from statistics import fmean, stdev

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lit_difrl.evaluation import EvaluationResult, SetScore
from lit_difrl.evaluation.stages import StageMatrix
from lit_difrl.evaluation.summary import named_metrics, sampling_speed, summarise
from lit_difrl.runs.journal import Finished
from lit_difrl.runs.samples import json_line, sample_record, token_texts
from lit_difrl.types import Grade, Row, Sample, Trajectory
from tests.tiny import tiny_tokenizer

RIGHT, WRONG, PARTLY = Grade(1.0, True), Grade(0.0, False), Grade(0.5, False)
FOUR_TOKENS = Trajectory([1], [5, 6, 7, 8, 9], [0, 0, 1, 1, 2], [0.0] * 5, 4, "stop_token", "x")


def sample(slot, grade, domain="math", index=0, trajectory=FOUR_TOKENS):
    row = Row("one id for all", [{"role": "user", "content": "?"}], domain)
    return Sample(row, slot, index, trajectory, grade)


def test_accuracy_leaves_out_partial_credit_ungraded_rows_and_grader_failures():
    grades = [RIGHT, WRONG, PARTLY, RIGHT, Grade(), Grade(), Grade(failure="it crashed")]
    summary = summarise([sample(*pair) for pair in enumerate(grades)], 1)
    assert summary["accuracy"] == 0.5
    assert summary["standard_error"] == pytest.approx(stdev([1, 0, 0, 1]) / 2)
    assert summary["reward"] == 0.625
    assert [summary[name] for name in ("samples", "ungraded", "grader_failures")] == [7, 2, 1]
    assert (summary["length"], summary["tokens_per_round"]) == (4, 2)


def test_tokens_a_forward_is_a_ratio_of_sums_over_the_responses_that_have_a_count():
    made = [replace(FOUR_TOKENS, length=n, forwards=f) for n, f in ((4, 2), (2, 3), (5, 0))]
    samples = [sample(slot, RIGHT, trajectory=one) for slot, one in enumerate(made)]
    assert summarise(samples, 1)["tokens_per_forward"] == 6 / 5
    assert "tokens_per_forward" not in summarise(samples[2:], 1)
    assert sample_record(samples[1], tiny_tokenizer())["forwards"] == 3


def test_the_sets_of_a_decoding_share_its_latest_clock_by_their_rounds():
    slow = Finished(replace(FOUR_TOKENS, rounds=[0, 1, 2, 3]), 12.0)
    fast, overlong = Finished(FOUR_TOKENS, 5.0), Finished(replace(FOUR_TOKENS, length=0), 0.1)
    stream = [overlong, slow, fast]
    assert sampling_speed([slow], stream) == {"seconds": 8, "tokens_per_second": 0.5}
    assert sampling_speed([fast], stream) == {"seconds": 4, "tokens_per_second": 1}
    assert sampling_speed([overlong], stream) == {}


def test_a_set_that_cannot_be_graded_has_no_accuracy():
    summary = summarise([sample(0, Grade()), sample(0, Grade(), index=1)], 2)
    assert not {"accuracy", "reward", "pass@2", "avg@2"} & summary.keys()


def test_accuracy_by_domain():
    rows = [(RIGHT, "math"), (WRONG, "math"), (RIGHT, "code"), (Grade(), "chat")]
    summary = summarise([sample(slot, *row) for slot, row in enumerate(rows)], 1)
    by_domain = {name: value for name, value in summary.items() if "/" in name}
    assert by_domain == {"accuracy/math": 0.5, "standard_error/math": 0.5, "accuracy/code": 1}


def test_pass_at_k_is_the_mean_over_every_choice_of_k_responses():
    groups = [[0, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0], [0, 1, 1, 0, 1, 0], [1, 1, 1, 1, 1, 1]]
    samples = [
        sample(slot, RIGHT if right else WRONG, index=index)
        for slot, group in enumerate(groups)
        for index, right in enumerate(group)
    ]
    summary = summarise(samples, 6)
    assert [name for name in summary if "@" in name] == ["avg@6", "pass@2", "pass@4", "pass@6"]
    for k in (2, 4, 6):
        expected = fmean(fmean(map(any, combinations(group, k))) for group in groups)
        assert summary[f"pass@{k}"] == pytest.approx(expected)
    assert summary["avg@6"] == pytest.approx(10 / 24)
    # Responses to one prompt are not independent, so the error is that of the prompts' means.
    assert summary["standard_error"] == pytest.approx(stdev(map(fmean, groups)) / 2)


def test_overall_accuracy_is_the_mean_of_each_sets_best_decoding():
    scores = [
        SetScore(name, decoding, {}, model, summary, [])
        for name, decoding, model, summary in [
            ("a", "slow", "policy", {"accuracy": 0.8, "tokens_per_forward": 1.0}),
            ("a", "fast", "policy", {"accuracy": 0.6, "tokens_per_forward": 3.0}),
            ("b", "slow", "policy", {"accuracy": 0.1}),
            ("b", "fast", "policy", {"accuracy": 0.2}),
            ("b", "fast", "reference", {"accuracy": 1.0}),
            ("chat", "slow", "policy", {"tokens_per_forward": 2.0}),
        ]
    ]
    metrics = named_metrics(scores, {"a": {"loss": 2.0}, "b": {}, "chat": {"loss": 1.0}})
    assert (metrics["eval/accuracy"], metrics["eval/loss"]) == (0.5, 1.5)
    assert (metrics["eval/a/accuracy"], metrics["eval/b/fast/accuracy"]) == (0.8, 0.2)
    assert (metrics["eval/a/tokens_per_forward"], metrics["eval/tokens_per_forward"]) == (3, 2.5)


def test_forgetting_is_the_fall_from_a_sets_best(capsys):
    matrix = StageMatrix()
    rows = [(0, None, 0.1, 0.0, 3.0), (5, "one", 0.9, 0.1, 1.0), (9, "two", 0.6, 0.8, 1.5)]
    for step, stage, first, second, loss in rows:
        metrics = {"eval/a/accuracy": first, "eval/b/accuracy": second, "eval/a/loss": loss}
        matrix.add(EvaluationResult(step, metrics | {"eval/a/fast/accuracy": 0.0}, [], stage))
    assert matrix.metrics() == pytest.approx(
        {
            "forgetting/accuracy": 0.15,
            "forgetting/accuracy/a": 0.3,
            "forgetting/accuracy/b": 0,
            "forgetting/loss": 0.5,
            "forgetting/loss/a": 0.5,
        }
    )
    matrix.show()
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["one", "5", "0.900", "0.100"] in lines
    assert ["(forgetting)", "0.300", "0.000"] in lines


def test_token_texts_join_up_to_the_text():
    tokenizer, text = tiny_tokenizer(), "é 数 🙂 x"
    ids = tokenizer.encode(text)
    texts = token_texts(ids, tokenizer)
    assert ("".join(texts), len(texts)) == (text, len(ids))


def test_token_texts_keep_sentencepiece_spaces():
    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁big": 1, "▁cat": 2}, "▁a"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    assert token_texts([1, 2, 1], tokenizer) == ["big", " cat", " big"]


def test_a_sample_line_shows_nothing_past_the_end_and_no_raw_escape():
    trajectory = Trajectory([1], [5, 6, 7], [1, 0, 2], [0.0] * 3, 2, "length", "\x1b[2J\ud800")
    made = sample(3, Grade(float("nan"), False), trajectory=trajectory)
    line = json_line(sample_record(made, tiny_tokenizer()))
    record = json.loads(line)
    assert line[:-1].isprintable()
    assert (record["token_ids"], record["rounds"], record["reward"]) == ([5, 6], [1, 0], None)
    assert record["response"] == trajectory.text
