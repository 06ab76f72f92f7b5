import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lit_difrl.data import files, json_files
from lit_difrl.data.columns import MAX_PROMPT_CHARACTERS
from lit_difrl.data.encoding import encode_prompt
from tests.data.helpers import jsonl, load, numbered, prompt, refusal, write

RECORDS = [
    {"question": 'Zoë has 3 €; she gets "4" more,\nso {how} much?', "answer": "7"},
    {"question": "What is $\\frac{0}{2}$?", "answer": "0"},
]


def table(records=RECORDS, header=None, **dialect):
    text = io.StringIO()
    rows = [header or list(records[0]), *(record.values() for record in records)]
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def parquet(records=RECORDS):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), data)
    return data.getvalue()


SAVED = {
    "lines.json": jsonl(RECORDS),
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"data": RECORDS}, indent=1),
    "trailing-comma.json": json.dumps(RECORDS, indent=1).removesuffix("\n]") + ",\n]\n",
    "joined.json": "".join("\ufeff" + json.dumps([record]) for record in RECORDS),
    "commas.jsonl": jsonl(RECORDS).replace("}\n", "},\n"),
    "indented.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "blank-lines.jsonl": "\n" + jsonl(RECORDS).replace("\n", "\r\n\r\n"),
    "joined.jsonl": "".join("\ufeff" + jsonl([record]) for record in RECORDS),
    "utf16.jsonl": jsonl(RECORDS).encode("utf-16"),
    "no-mark.jsonl": jsonl(RECORDS).encode("utf-16-be"),
    "rows.jsonl.gz": gzip.compress(jsonl(RECORDS).encode()),
    "rows.csv.gz": gzip.compress(table().encode()),
    "rows.parquet": parquet(),
    "no-suffix": parquet(),
    "rows.csv": table(),
    "excel.csv": table().replace(",\n", ",\r\n").encode("utf-8-sig"),
    "rows.tsv": table(delimiter="\t"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "capitals.csv": table(header=["QUESTION", "Ground Truth Answer"]),
    "titled.csv": "Quiz, week 3\n,\n" + table() + ",\n\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_rows_gives_the_same_token_ids(name, tokenizer):
    rows = load(write(SAVED[name], name))
    assert [row.answer for row in rows] == ["7", "0"]
    assert [encode_prompt(tokenizer, row) for row in rows] == [
        tokenizer.encode(f"<|im_start|>user\n{r['question']}<|im_end|>\n<|im_start|>assistant\n")
        for r in RECORDS
    ]


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
@given(st.lists(st.text("a,;|\"'\n\t {}\\é\u2028", max_size=12), min_size=1, max_size=4))
def test_any_text_survives_csv_and_json(texts):
    records = [{"question": f"Q{text}", "answer": "1"} for text in texts]
    for content in (table(records), table(records, delimiter=";"), json.dumps(records, indent=1)):
        assert list(map(prompt, load(write(content, "rows")))) == [f"Q{text}" for text in texts]


BROKEN = [
    ("a.jsonl", jsonl(RECORDS) + '\n{"question": "x"', "a.jsonl, line 4: not valid JSON"),
    ("a.jsonl", '{"question": "\\sqrt"}', "write each backslash twice"),
    ("a.jsonl", jsonl([*RECORDS, {"question": " ", "id": 3}]), "line 3: field 'question' is empty"),
    ("a.jsonl", '{"query": "x"}', "'query'. Name the prompt's column"),
    ("a.jsonl", '{"question": "\\ud83d"}', "line 1: the text has half of a Unicode"),
    ("a.json", '[\n{"question": "x"},\n3]', "a.json, row 2: expected an object"),
    ("a.json", '[\n{"question": "x"}\n{"question": "y"}]', "line 3: not valid JSON: Expecting ','"),
    ("a.json", '[{"question": "x"},', "cut short"),
    ("a.json", '{"data": [{"question": "x"}], "n": 1}', "'data' must be its object's only field"),
    ("a.json", "// notes, mine\n" + json.dumps(RECORDS, indent=1), "line 1: not valid JSON"),
    ("a.csv", 'question,answer\n"two\nlines",1\nOne, two,3\n', "a.csv, line 4: 3 cells"),
    ("a.csv", 'question,answer\n"open,1\nnext,2\n', "a.csv, line 2: unexpected end"),
    ("a.csv", "question,answer\nx\0,1\n", "a.csv, line 2: found a NUL byte"),
    ("a.csv", "q,a\nx,1\n", "found no header"),
    ("a.csv", "question,answer,answer\nx,1,2\n", "two columns are called 'answer'"),
    ("a.csv", table().encode("cp1252"), "line 2: the text is not utf-8"),
    ("a.csv", "question;answer\nHalf of 3?;1,5\n", "line 2: field 'answer' is '1,5', which is amb"),
    ("a.csv", "question,answer\n", "has no rows"),
    ("a.jsonl", "", "has no rows"),
    ("a.gz", SAVED["rows.jsonl.gz"][:-12], "unfinished gzip"),
    ("a.parquet", parquet()[:-20], "unfinished Parquet"),
    ("a.parquet", parquet([*RECORDS, {"answer": "1"}]), "row 3: field 'question' is empty"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.xlsx", b"PK\x03\x04", "save the sheet as CSV"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_refused_with_its_place_and_cause(name, content, message):
    assert message in refusal(write(content, name))


def test_the_settings_that_messages_suggest_work():
    name = write("q;a\nZoë's half of 2501?;1.250,5\n".encode("cp1252"), "a.csv")
    columns = {"question": "q", "answer": "a"}
    (row,) = load(name, encoding="cp1252", decimal="comma", columns=columns)
    assert (prompt(row), row.answer) == ("Zoë's half of 2501?", "1250.5")


def test_an_unknown_encoding_is_named():
    assert "encoding 'ansi' is unknown" in refusal(write(table(), "a.csv"), encoding="ansi")


def test_skipped_rows_are_counted_and_placed(caplog):
    rows = load(write("{oops\n" * 7 + jsonl(RECORDS)), skip_bad_rows=True)
    assert len(rows) == 2
    assert "left out 7 bad rows:\nrows.jsonl, line 1" in caplog.text


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("question,answer\nx,1\ny,\n", "no answer or tests, unlike the others"),
        ("question,answer\nx,1\nTotal,1\n", "a spreadsheet's total"),
        ('\n\n{"question": "What is \\frac12?"}', "backslash is written twice"),
    ],
)
def test_a_doubtful_row_is_kept_with_a_warning(caplog, content, warning):
    load(write(content, "rows"))
    assert warning in caplog.text and "The first is rows, line 3" in caplog.text


@pytest.mark.parametrize("depth", [64, 100_000])
@pytest.mark.parametrize("around", ["{}", "[{}]"])
def test_nesting_past_the_limit_is_refused(depth, around):
    def nested(levels):
        return write(around.format('{"question": "x", "a": ' + "[" * levels + "]" * levels + "}"))

    assert len(load(nested(63))) == 1
    place = "row 1" if (around, depth) == ("[{}]", 64) else "line 1"
    assert f"{place}: the row is nested deeper than the limit of 64" in refusal(nested(depth))


def test_size_past_the_limit_is_refused(monkeypatch):
    too_long = [{"question": "x" * (MAX_PROMPT_CHARACTERS + 1)}]
    assert "field 'question' is over the limit" in refusal(too_long)
    for reader in (json_files, files):
        monkeypatch.setattr(reader, "MAX_RECORD_CHARACTERS", 1000)
    records = [{"question": "x", "notes": "y" * 2000}]
    for content in (jsonl(records), json.dumps(records), table(records)):
        assert "the row is over the limit" in refusal(write(content, "rows"))


def test_a_glob_reads_its_files_in_order():
    write(numbered(2, "b"), "parts/2.jsonl")
    write(numbered(1, "a"), "parts/1.jsonl")
    assert [row.id for row in load("parts/*.jsonl")] == ["a0", "b0", "b1"]
    assert [row.id for row in load("parts", file="2.*")] == ["b0", "b1"]
    assert "has no file 3.jsonl" in refusal("parts", file="3.jsonl")
    assert "does not exist" in refusal("parts/3.jsonl")
    assert "is a file, so it takes no split" in refusal("parts/1.jsonl", split="test")
