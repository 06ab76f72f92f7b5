import json

import pandas
import pytest

from lit_difrl.data import RowFormat
from lit_difrl.data.bundle import bundled
from lit_difrl.rewards import GraderSpec
from tests.data.helpers import load, prompt, refusal, verdicts, write

SAMPLES = sorted(path.stem for path in bundled("data").glob("samples/*.jsonl"))


@pytest.mark.parametrize(
    ("sample", "grader", "answers"),
    [
        ("gsm8k", "math", ["7", "1250", "-5", "0"]),
        ("math", "math", ["32", "\\frac{5}{8}", "2\\sqrt{3}", "(-3, 3)"]),
        ("answers", "math", ["42", "6", "2.5", "27"]),
        ("verl", "math", ["17", "9", "56", "-15"]),
        ("choice", "choice", ["B", "A", "C", "D"]),
    ],
)
def test_answers_are_found_and_graded(pool, sample, grader, answers):
    rows = load(f"samples/{sample}")
    assert [(row.answer, row.graders) for row in rows] == [
        (answer, (GraderSpec(grader),)) for answer in answers
    ]
    boxed = [f"\\boxed{{{answer}}}" for answer in answers]
    assert verdicts(pool, [*rows, *rows], boxed + boxed[::-1]) == [True] * 4 + [False] * 4


@pytest.mark.parametrize(
    "sample", ["humaneval", "mbpp", "stdio", "prefix", "livecodebench", "mixed"]
)
def test_each_code_shape_passes_its_own_solution_only(pool, sample):
    rows = [row for row in load(f"samples/{sample}") if row.domain == "code"]
    solutions = [row.columns.get("code") or row.columns["canonical_solution"] for row in rows]
    assert verdicts(pool, [*rows, rows[0]], [*solutions, solutions[1]]) == [
        *[True] * len(rows),
        False,
    ]


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample_that_pandas_saved_as_csv_gives_the_same_rows(sample):
    def meaning(row):
        return row.messages, row.answer, row.tests, row.response, row.chosen, row.prefill

    lines = (bundled("data") / f"samples/{sample}.jsonl").read_text().splitlines()
    pandas.DataFrame(map(json.loads, lines)).to_csv("rows.csv")
    assert list(map(meaning, load("rows.csv"))) == list(map(meaning, load(f"samples/{sample}")))


def test_verl_parquet_loads():
    pandas.read_json(bundled("data") / "samples/verl.jsonl", lines=True).to_parquet("verl.parquet")
    row = load("verl.parquet")[3]
    assert (prompt(row), row.answer) == ("What is 20 - 35?", "-15")
    assert row.columns["extra_info"] == {"index": 3}


def test_every_spelling_of_a_number_matches_that_number_only(pool):
    spellings = ["042", 42, 42.0, ["42"], "6*7=42\n#### 42"]
    rows = load([{"question": "x", "answer": answer} for answer in spellings])
    assert verdicts(pool, [*rows, *rows], ["42"] * 5 + ["142"] * 5) == [True] * 5 + [False] * 5
    rows = load([{"question": "x", "answer": a} for a in ["3+4=7\n#### -1,250", 0, "N/A", None]])
    assert [row.answer for row in rows] == ["-1250", "0", None, None]
    assert [bool(row.graders) for row in rows] == [True, True, False, False]


@pytest.mark.parametrize("answer", ["n/a", "NaN", "#DIV/0!", "#N/A"])
def test_a_placeholder_is_no_answer_and_is_counted(answer, caplog):
    rows = load([{"question": "x", "answer": each} for each in (answer, "Na", "None")])
    assert [row.answer for row in rows] == [None, "Na", "None"]
    assert "1 rows have no answer" in caplog.text


@pytest.mark.parametrize("domain", [" Science.", "ｓｃｉｅｎｃｅ"])
def test_domains_and_roles_are_understood_however_they_are_typed(domain):
    turn = {"role": " User ", "content": "x"}
    (row,) = load([{"messages": [turn], "answer": "b", "domain": domain}])
    assert (row.domain, row.answer, row.messages[0]["role"]) == ("science", "B", "user")


def test_a_pair_may_repeat_its_prompt_in_every_column_as_ultrafeedback_does():
    def chat(reply):
        return [{"content": "Hi", "role": "user"}, {"content": reply, "role": "assistant"}]

    columns = {"chosen": chat("Hello"), "rejected": chat("No"), "messages": chat("Hello")}
    (row,) = load([{"prompt": "Hi", "prompt_id": "0a", "score_chosen": 8.5} | columns])
    assert (row.messages, row.chosen, row.rejected) == (chat("")[:1], "Hello", "No")


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["red", "blue"], "answer": 1},
        {"choices": ["red", "blue"], "answer": "(b)"},
        {"choices": ["red", "blue"], "answer": "blue"},
        {"options": ["A)red", "B)blue"], "correct": "B"},
        {"options": {"A": "red", "B": "blue"}, "answer": "B"},
        {"choices": {"text": ["red", "blue"], "label": ["1", "2"]}, "answer": "2"},
    ],
)
def test_every_form_of_options_gives_the_same_question(fields):
    (row,) = load([{"question": "Sky?"} | fields], template="{question}")
    assert (prompt(row), row.answer, row.domain) == ("Sky?\nA. red\nB. blue", "B", "science")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"choices": ["a", "b"], "answer": 2}, "field 'answer' is 2, which names none"),
        ({"options": "a or b", "answer": "A"}, "field 'options' must list"),
        ({"chosen": "yes"}, "field 'rejected' is empty"),
        ({"answer": "so ####"}, "field 'answer' has nothing after"),
        ({"messages": [{"role": "bot", "content": "x"}]}, "field 'messages' has the role 'bot'"),
        ({"test_input": ["1", "2"], "test_output": ["1"]}, "field 'test_input' has 2 inputs"),
    ],
)
def test_a_bad_field_is_named(fields, message):
    assert f"rows.jsonl, line 2: {message}" in refusal(
        [{"question": "x"}, {"question": "x"} | fields]
    )


def test_references_and_pairs_are_split_from_their_prompts():
    chat = load("samples/sft")[-1]
    assert [turn["role"] for turn in chat.messages] == ["system", "user"]
    assert chat.response == "Seven."
    pairs = [(prompt(row), row.chosen, row.rejected) for row in load("samples/preference")]
    assert pairs[0] == ("What is 2 + 2?", "4.", "5.")
    assert pairs[3] == ("Say hello in French.", "Bonjour.", "Hola.")
    assert not any(row.graders or row.response for row in load("samples/prompts"))


def test_a_mapping_covers_other_shapes_and_other_columns_reach_the_grader():
    record = {"Query": "Why?", "labels": {"final": ["3"]}, "answer": "Because.", "unit": "kg"}
    columns = {"question": "query", "answer": "labels.final.0", "response": "answer"}
    (row,) = load([record], columns=columns, template="{Query} In {unit}.")
    assert (prompt(row), row.answer, row.response) == ("Why? In kg.", "3", "Because.")
    assert row.columns == record
    assert "has no column 'gold'" in refusal([{"question": "x"}], columns={"answer": "gold"})
    assert "'query' is not one of" in refusal([record], columns={"query": "question"})


def test_each_domain_of_a_file_has_its_own_format(caplog):
    own = {"class_path": "mine.Style", "init_args": {"short": True}, "weight": 0.2}
    domains = {
        "math": RowFormat(template="Solve: {question}", max_new_tokens=9),
        "Chat": RowFormat(graders=[own]),
        "biology": RowFormat(),
    }
    rows = load("samples/mixed", domains=domains, max_new_tokens=20)[1:5]
    assert prompt(rows[0]) == "Solve: What is 3/4 of 20?"
    assert [(row.domain, row.graders, row.max_new_tokens) for row in rows] == [
        ("math", (GraderSpec("math"),), 9),
        ("science", (GraderSpec("choice"),), 20),
        ("chat", (GraderSpec("mine.Style", {"short": True}, 0.2),), 20),
        ("code", (GraderSpec("code"),), 20),
    ]
    assert "no row has the domain 'biology'" in caplog.text


def test_an_answer_that_no_grader_fits_is_reported(caplog):
    (row,) = load([{"question": "Name the gas.", "answer": "neon", "domain": "science"}])
    assert row.graders == ()
    assert "that no grader fits" in caplog.text


@pytest.mark.parametrize(
    ("where", "levels"),
    [
        ({"level": [3, 4, 5]}, "345"),
        ({"Level": "Level 1"}, "1"),
        ({"level": {"from": 3, "to": 10}, "type": "algebra"}, "45"),
    ],
)
def test_where_keeps_the_rows_asked_for(where, levels):
    assert "".join(row.columns["level"][-1] for row in load("samples/math", where=where)) == levels


def test_a_limit_counts_kept_rows_and_an_empty_filter_is_explained():
    assert [row.answer for row in load("samples/math", where={"level": [4, 5]}, limit=1)] == [
        "2\\sqrt{3}"
    ]
    assert "none of its 4 passes" in refusal("samples/math", where={"level": 9})
    assert "has no column 'levl'" in refusal("samples/math", where={"levl": 3})
    assert "a range is like" in refusal(write([{"question": "x"}]), where={"level": {"min": 3}})
