import pandas
import pytest

from lit_difrl.data import Source
from lit_difrl.data.loading import load_rows
from tests.data.helpers import load, prompt, refusal, write

ALPACA = {"instruction": "Double it.", "input": "4", "output": "8"}
PAIR = {"input": "4", "output": "8"}


def test_the_first_turn_is_the_prompt_and_a_reference_is_neither_answer_nor_response(caplog):
    row = load("samples/turns")[1]
    assert (row.id, row.messages) == ("2", [{"role": "user", "content": "What is 12 * 12?"}])
    assert (row.domain, row.answer, row.response, row.graders) == ("chat", None, None, ())
    assert (row.columns["turns"][1], row.columns["reference"][0]) == ("And half of that?", "144")
    assert not caplog.text
    assert load("samples/turns", columns={"answer": "reference.0"})[1].answer == "144"


@pytest.mark.parametrize("sample", ["instruction", "instances"])
def test_an_input_follows_its_instruction_and_the_output_is_a_response(sample, caplog):
    rows = load(f"samples/{sample}")
    assert [(prompt(row), row.response) for row in rows[::2]] == [
        ("Name a red fruit.", "A cherry."),
        ("Add these up.\n\n12\n30", "42"),
    ]
    assert not any(row.answer or row.graders for row in rows) and not caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        {"Input": 4, "Output": 8.0, "history": "[]"},
        {"context": "4", "response": "8"},
        {"input": "4", "response": "8", "output": "other"},
        {"instances": {"input": ["4"], "output": ["8"]}},
        {"instances": [], "turns": None} | PAIR,
    ],
)
def test_every_form_of_an_instruction_gives_the_same_row(fields):
    (row,) = load([{"instruction": "Double it."} | fields])
    assert (prompt(row), row.response) == ("Double it.\n\n4", "8")


def test_further_instances_are_counted(caplog):
    (row,) = load([{"instruction": "Double it.", "instances": [PAIR, {"input": "5"}]}])
    assert prompt(row) == "Double it.\n\n4"
    assert "1 rows have several instances" in caplog.text


def test_an_instruction_takes_a_system_prompt_a_template_and_a_mapping():
    settings = {"template": "{input}: {instruction}", "columns": {"response": None}}
    (row,) = load([ALPACA | {"system": "Be brief."}], **settings)
    assert [turn["content"] for turn in row.messages] == ["Be brief.", "4: Double it."]
    assert row.response is None
    assert load([ALPACA], columns={"answer": "output"})[0].answer == "8"


def test_any_other_prompt_outranks_these_shapes():
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    others = [{"question": "Hi", "turns": 2}, {"chosen": chat, "rejected": chat}]
    rows = load([ALPACA | fields for fields in others])
    assert [(prompt(row), row.response) for row in rows] == [("Hi", None)] * 2
    (row,) = load([ALPACA], columns={"question": "instruction"})
    assert (prompt(row), row.response, row.columns) == ("Double it.", None, ALPACA)


def test_scoring_never_takes_an_output_for_the_models_response():
    (row,) = load_rows(Source(write([ALPACA | {"turns": 2}])), need_prompt=False)
    assert (row.messages, row.response) == ([], None)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"id": 1, "turns": []}, "'turns' is empty"),
        ({"turns": [" ", "x"]}, "'turns' starts with an empty turn"),
        ({"turns": '["cut sh'}, "'turns' must list the user's turns"),
        ({"turns": [{"role": "user", "content": "x"}]}, "`columns: {question: turns}`"),
        (ALPACA | {"instruction": ""}, "'instruction' is empty"),
        (ALPACA | {"question": ""}, "'question' is empty"),
        (ALPACA | {"input": ["4"]}, "'input' must be text"),
        (ALPACA | {"history": [["Hi", "Hello"]]}, "'history' is not read"),
        (ALPACA | {"instances": ["4"]}, "'instances' must list objects"),
        (ALPACA | {"instances": [{"text": "4"}]}, "'instances' must list objects"),
    ],
)
def test_a_bad_field_is_named(fields, message):
    assert message in refusal([fields])


def test_a_csv_header_is_not_confused_with_a_title_or_a_cell():
    assert prompt(load(write("Instruction\nquestion\nWhy?\n", "a.csv"))[0]) == "Why?"
    text = "instruction,input,output\nName its kind.,Why?,question\n"
    assert load(write(text, "b.csv"))[0].response == "question"


def test_lists_are_read_from_parquet_and_from_the_csv_that_pandas_makes_of_it():
    records = [{"turns": ["One?", "Two?"]}, {"instruction": "Double it.", "instances": [PAIR]}]
    pandas.DataFrame(records).to_parquet("rows.parquet")
    pandas.read_parquet("rows.parquet").to_csv("rows.csv")
    for name in ("rows.parquet", "rows.csv"):
        assert list(map(prompt, load(name))) == ["One?", "Double it.\n\n4"]
