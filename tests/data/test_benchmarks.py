import json
import os
import subprocess
import sys

import pytest

from lit_difrl.data import RowFormat, Source, benchmarks
from lit_difrl.data.loading import load_rows
from tests.data.helpers import load, numbered, prompt, refusal, write

GPQA = {"Question": "Which?", "Correct Answer": "right"} | {
    f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)
}
# Each benchmark, rows with its columns, and its first row's grader and answer.
SHAPES = {
    "gsm8k": ("samples/gsm8k", "math", "7"),
    "math": ("samples/math", "math", "32"),
    "math500": ([{"problem": "x", "solution": "\\boxed{2}", "answer": "2.0"}], "math", "2.0"),
    "math_tracerl": ("samples/answers", "math", "42"),
    "aime2024": ([{"ID": "I-1", "Problem": "x", "Solution": "y", "Answer": 33}], "math", "33"),
    "aime2025": ([{"id": "0", "problem": "x", "answer": "70"}], "math", "70"),
    "mmlu": ([{"question": "x", "choices": ["3", "2", "1", "0"], "answer": 0}], "choice", "A"),
    "mmlu_pro": ([{"question": "x", "options": list("klmnopqrst"), "answer": "J"}], "choice", "J"),
    "gpqa_diamond": ([{"question": "x (A) y (B) z", "ground_truth_answer": "B"}], "choice", "B"),
    "humaneval": ("samples/humaneval", "code", None),
    "mbpp": ("samples/mbpp", "code", None),
    "livecodebench": ("samples/livecodebench", "code", None),
    "primeintellect": ("samples/stdio", "code", None),
    "opdlm_train": ("samples/mixed", "math", "42"),
}


@pytest.mark.parametrize("name", benchmarks.names())
def test_each_benchmark_reads_a_local_copy(name, caplog):
    copy, grader, answer = SHAPES[name]
    row = load(name, path=copy if isinstance(copy, str) else write(copy))[0]
    assert ([spec.name for spec in row.graders], row.answer) == ([grader], answer)
    assert {"math": "\\boxed{}", "choice": "Answer: X", "code": "```python"}[grader] in prompt(row)
    assert not caplog.text


def test_gpqa_moves_its_right_answer_among_the_options():
    copy = write([GPQA | {"Correct Answer": f"right {n}"} for n in range(20)])
    rows = load("GPQA-Diamond", path=copy)
    assert all(f"\n{row.answer}. right" in prompt(row) for row in rows)
    assert {row.answer for row in rows} == set("ABCD")
    assert list(rows) == list(load("gpqa_diamond", path=copy))


def test_livecodebench_keeps_its_window_and_asks_for_the_right_kind_of_code():
    program, method = load("livecodebench", path="samples/livecodebench")
    assert "stdin" in prompt(program) and "class Solution" not in prompt(program)
    assert "stdin" not in prompt(method) and "class Solution" in prompt(method)
    assert (
        len(load("livecodebench", path="samples/livecodebench", where={"contest_date": None})) == 3
    )


def test_opdlms_mix_keeps_rows_with_malformed_tests_ungraded(caplog):
    tests = {"type": "fn_call", "fn_name": "f", "cases": [{"args": "prose", "expected": 1}]}
    copy = write([{"question": "x", "domain": "code", "tests_json": json.dumps(tests)}])
    assert "field 'tests_json'" in refusal(copy)
    (row,) = load("opdlm_train", path=copy)
    assert (row.graders, row.max_new_tokens) == ((), 2048)
    assert "1 rows have malformed tests. The first is rows.jsonl, line 1" in caplog.text


def test_the_users_settings_outrank_a_benchmarks():
    def caps(**settings):
        rows = load("opdlm_train", path="samples/mixed", **settings)
        assert "\\boxed{}" in prompt(rows[0])
        return [row.max_new_tokens for row in rows[1:4]]

    assert caps() == [4096, 1024, 2048]
    assert caps(max_new_tokens=8, domains={"math": RowFormat(max_new_tokens=9)}) == [9, 8, 8]


def test_a_user_adds_a_benchmark_by_adding_a_file():
    write([{"q": "Why?", "answer": "so"}], "data/benchmarks/riddles.jsonl")
    definition = "source: riddles.jsonl\ncolumns: {question: q}\ngraders: [exact]\n"
    for name in ("riddles", write(definition, "data/benchmarks/riddles.yaml")):
        (row,) = load(name)
        assert (row.id, prompt(row), row.graders[0].name) == ("riddles:1", "Why?", "exact")
    assert "tmplate" in refusal(write(definition + "tmplate: x", "bad.yaml"))


def test_a_wrong_name_gets_a_hint():
    assert "Did you mean gsm8k?" in refusal("gsm9k")
    assert "Did you mean samples/sft?" in refusal("samples/stf")
    assert "so it takes no split" in refusal("primeintellect", split="test")
    assert "local copy nowhere.jsonl does not exist" in refusal("gsm8k", path="nowhere.jsonl")


HUB_USER = """
from lit_difrl.data import Source
from lit_difrl.data.loading import load_rows
from lit_difrl.errors import UserError
import datasets

datasets.Dataset.from_list([{"id": "saved0", "question": "x"}]).save_to_disk("saved")
for source, split in [
    (Source("gsm8k", path="clone"), "train"),
    (Source("gsm8k", path="clone"), "test"),
    (Source("clone", config="other"), "test"),
    (Source("saved"), "test"),
    (Source("me/quiz", file="test*.jsonl", revision="v1"), "test"),
    (Source("clone", config="other"), "train"),
    (Source("me/absent"), "test"),
]:
    try:
        print(*(row.id for row in load_rows(source, split)))
    except UserError as error:
        print(error)
"""
CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]
- config_name: other
  data_files: [{split: test, path: c.jsonl}]
---
"""


def test_hub_data_sets_load_from_a_clone_and_from_the_hubs_cache(tmp_path):
    write(CARD, "clone/README.md")
    for name in "abc":
        write(numbered(1, name), f"clone/{name}.jsonl")
    cached, commit = "hf/hub/datasets--me--quiz", "1" * 40
    write(commit, f"{cached}/refs/v1")
    for name in ("test", "test2", "train"):
        write(numbered(1, name), f"{cached}/snapshots/{commit}/{name}.jsonl")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output([sys.executable, "-c", HUB_USER], env=environment, text=True)
    *loaded, no_split, offline = output.splitlines()
    assert loaded == ["a0", "b0", "c0", "saved0", "test0 test20"]
    assert "cannot load split 'train' of clone" in no_split and "['test']" in no_split
    assert "cannot load split 'test' of me/absent" in offline and "`path`" in offline


def test_the_lookup_task_tests_on_people_that_it_never_trains_on():
    train, test = (load_rows(Source("lookup"), split) for split in ("train", "test"))
    assert (len(train), len(test)) == (2000, 120)
    people = [{prompt(row).partition(".")[0] for row in rows} for rows in (train, test)]
    assert not people[0] & people[1]


def test_everyday_tests_on_prompts_that_it_never_trains_on(caplog):
    train, test = (load_rows(Source("everyday"), split) for split in ("train", "test"))
    assert (len(train), len(test)) == (672, 64)
    rows = [*train, *test]
    assert len({prompt(row) for row in rows}) == len({row.id for row in rows}) == len(rows)
    assert {(row.domain, row.answer, row.response, row.graders) for row in rows} == {
        ("chat", None, None, ())
    }
    assert list(load("everyday", split="train", limit=3)) == train[:3]
    assert not caplog.text


@pytest.mark.parametrize("name", ["everyday", "lookup"])
def test_a_built_in_task_refuses_what_it_does_not_have(name):
    assert f"{name} has the splits train and test, not 'dev'" in refusal(name, split="dev")
    assert "so it takes no path" in refusal(name, path="rows.jsonl")
    assert f"Did you mean {name}?" in refusal(name + "s")


def test_a_folder_of_the_users_own_comes_before_everyday(tmp_path, monkeypatch):
    (tmp_path / "everyday").mkdir()
    (tmp_path / "everyday/train.jsonl").write_text('{"question": "Mine?"}\n')
    monkeypatch.chdir(tmp_path)
    assert [prompt(row) for row in load_rows(Source("everyday"), "train")] == ["Mine?"]
