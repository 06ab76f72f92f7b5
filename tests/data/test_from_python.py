"""Sources and graders that are Python objects, and arguments of the wrong type."""

import json
import re
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pytest
from lightning import Trainer

from lit_difrl import DataModule, Decoding, DiffusionRL, PolicyConfig, Source, Stage, UserError
from lit_difrl.data.loading import load_rows
from lit_difrl.rewards import Response
from tests.data.helpers import load, numbered, write
from tests.rewards.helpers import constant
from tests.tiny import tiny_model

RECORDS = [
    {"question": "Zoë's half of 3?", "choices": ["1.5", "2"], "answer": 0, "level": 1},
    {"question": "2 + 2?", "choices": ["3", "4"], "answer": 1, "level": 2},
]
NUMPY = [r | {"choices": np.array(r["choices"]), "level": np.int64(r["level"])} for r in RECORDS]


def rewards(pool, *graders, texts=("a", "bb")):
    (row,) = load_rows(Source(numbered(1), graders=list(graders)))
    pool.check(row.graders)
    return [grade.reward for grade in pool.grade([row] * len(texts), list(map(Response, texts)))]


@pytest.mark.parametrize(
    "rows",
    [
        RECORDS,
        tuple(RECORDS),
        NUMPY,
        datasets.Dataset.from_list(RECORDS),
        datasets.Dataset.from_list(RECORDS[::-1]).select([1, 0]).with_format("numpy"),
    ],
)
def test_rows_in_memory_are_the_rows_of_their_file(rows):
    ours, saved = load_rows(Source(rows)), load(RECORDS)
    assert (ours[:], ours.fingerprint) == (saved[:], saved.fingerprint)
    assert load_rows(Source(rows, where={"level": 2})).fingerprint != saved.fingerprint


def test_a_data_sets_column_of_mixed_types_holds_its_values_and_not_their_json():
    mixed = [{"question": "a", "answer": 1}, {"question": "b", "answer": "x"}]
    rows = load_rows(Source(datasets.Dataset.from_list(mixed, on_mixed_types="use_json")))
    assert [row.answer for row in rows] == ["1", "x"]


def test_two_data_sets_of_one_size_are_not_taken_for_one():
    sets = [datasets.Dataset.from_list(numbered(2, prefix)) for prefix in "ab"]
    data = DataModule([Source(rows, graders=[]) for rows in sets])
    data.setup("fit")
    assert [row.id for rows in data.stream.sources for row in rows] == ["a0", "a1", "b0", "b1"]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([], {}, "has no rows"),
        ([*RECORDS, {"question": "", "id": 3}], {}, "row 3: field 'question' is empty"),
        ([{"question": b"x"}], {}, "row 1: .* holds the bytes b'x'"),
        (RECORDS, {"split": "test"}, "is in memory, so it takes no split"),
        (datasets.Dataset.from_list(RECORDS).with_transform(dict), {}, "apply it with `map`"),
    ],
)
def test_bad_rows_in_memory_are_refused(rows, settings, message):
    with pytest.raises(UserError, match=message):
        load_rows(Source(rows, **settings))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Source, "source", None),
        (Source, "source", {"question": ["x"]}),
        (Source, "source", ["a.jsonl", "b.jsonl"]),
        (Source, "source", datasets.DatasetDict()),
        (Source, "limit", "3"),
        (Source, "limit", 2.5),
        (Source, "skip_bad_rows", "no"),
        (Source, "decimal", ","),
        (Source, "graders", "math"),
        (Source, "graders", len),
        (Source, "graders", [3]),
        (Source, "columns", ["question"]),
        (Source, "few_shot", [("1+1?", "2")]),
        (Source, "few_shot", [{"question": "1+1?", "answer": "2"}]),
        (Source, "few_shot", [{"question": "1+1?", "response": 2}]),
        (Source, "domains", {"math": {"template": 3}}),
        (Stage, "name", 1),
        (Stage, "train", Source("lookup")),
        (Stage, "train", ["lookup"]),
        (Stage, "steps", "2"),
    ],
)
def test_a_wrong_type_is_refused_by_its_arguments_name(kind, name, value):
    stage = {"name": "first", "train": [Source("lookup")], "steps": 1}
    with pytest.raises(UserError, match=f"{name} must |^{name}: "):
        kind(**({"source": "lookup"} if kind is Source else stage) | {name: value})


def test_settings_may_be_written_as_python_code_writes_them():
    source = Source(
        Path(write(numbered(3))),
        limit=np.int64(2),
        graders=("exact",),
        domains={"math": {"few_shot": [{"question": "1+1?", "response": "2"}]}},
    )
    rows = load_rows(source)
    assert len(rows) == 2
    assert [turn["content"] for turn in rows[0].messages] == ["1+1?", "2", "q0?"]


def test_few_shot_examples_keep_the_fingerprint_that_checkpoints_hold():
    shots = [{"question": "1+1?", "response": "2"}]
    assert load("samples/sft", few_shot=shots, graders=["exact"]).fingerprint == "c263a30a929ac049"


def test_any_callable_is_a_grader(pool):
    def times(factor):
        return lambda response, row: factor * len(response.text)

    class Scaled:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, response, row):
            return self.factor * len(response.text)

    assert rewards(pool, times(1), times(10)) == [11, 22]
    assert rewards(pool, times(1)) == [1, 2]
    assert rewards(pool, partial(constant, value=3), Scaled(2)) == [5, 7]
    assert rewards(pool, {"name": Scaled, "init_args": {"factor": 4}, "weight": 0.5}) == [2, 4]


def test_a_function_that_cannot_grade_is_refused_before_any_row(pool):
    lock = threading.Lock()
    with pytest.raises(UserError, match="Cannot send grader .*lambda.*lock"):
        rewards(pool, lambda response, row: lock.locked())
    with pytest.raises(UserError, match=r"callable as f\(response, row\)"):
        rewards(pool, lambda response: 1)


def test_the_manuals_python_examples_run(pool):
    names = {"__name__": "__main__"}
    for page in ("data", "graders"):
        manual = (Path(__file__).parents[2] / f"docs/{page}.md").read_text()
        exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], names)
    names["data"].grader_workers = 1
    names["data"].setup("fit")
    names["data"].teardown("fit")
    assert names["data"].stream.row_count == 80
    row = load_rows(names["source"])[0]
    (grade,) = pool.grade([row], [Response(row.answer, tokens=1)])
    assert (grade.reward, grade.correct) == (1.1, True)


SCRIPT = """
import json
import re
from lit_difrl import Source
from lit_difrl.data.loading import load_rows
from lit_difrl.rewards import GraderPool, Response, grading_record

def length(response, row):
    return SCALE * len(response.text)

source = Source([{"question": "x"}], graders=[length])
SCALE = 2
rows = load_rows(source)
(grade,) = GraderPool(1).grade(rows, [Response("abc")])
print(json.dumps([grade.reward, rows.fingerprint, grading_record(rows[0])["grading"]["graders"]]))
"""


def test_a_function_of_the_running_script_grades_and_is_recorded_by_name():
    command = [sys.executable, write(SCRIPT, "script.py")]
    first, second = (json.loads(subprocess.check_output(command)) for _ in range(2))
    assert first == second
    assert first[::2] == [
        6,
        [{"name": "__main__.length", "args": {}, "weight": 1, "timeout": None}],
    ]


@pytest.mark.filterwarnings("ignore")
def test_a_stock_trainer_fits_on_rows_in_memory_with_a_lambda_as_grader(tmp_path):
    graders = [lambda response, row: row.columns["level"] / 4]
    data = DataModule(
        [Source(RECORDS, graders=graders)],
        {"quiz": Source(datasets.Dataset.from_list(RECORDS), graders=[lambda *_: True])},
        prompts_per_step=2,
        grader_workers=1,
    )
    policy = PolicyConfig(str(tiny_model(tmp_path / "tiny")), block_size=4)
    trainer = Trainer(accelerator="cpu", max_steps=1, val_check_interval=1, logger=False)
    trainer.fit(DiffusionRL(policy, rollout=Decoding(max_new_tokens=4)), datamodule=data)
    assert trainer.callback_metrics["rollout/reward"] == 0.375
    assert trainer.callback_metrics["eval/accuracy"] == 1
