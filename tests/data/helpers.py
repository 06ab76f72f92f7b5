import json
from pathlib import Path

import pytest

from lit_difrl.data import Source
from lit_difrl.data.loading import load_rows
from lit_difrl.errors import UserError
from lit_difrl.types import Response


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(content, name="rows.jsonl"):
    """Save records, text or bytes in the current folder."""
    content = jsonl(content) if isinstance(content, list) else content
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def load(source, **settings):
    """The rows of a named source, or of a list of records."""
    return load_rows(Source(write(source) if isinstance(source, list) else source, **settings))


def refusal(source, **settings):
    with pytest.raises(UserError) as caught:
        load(source, **settings)
    return str(caught.value)


def numbered(count, prefix="q"):
    return [{"id": f"{prefix}{n}", "question": f"{prefix}{n}?", "answer": n} for n in range(count)]


def prompt(row):
    return row.messages[-1]["content"]


def verdicts(pool, rows, texts):
    return [grade.correct for grade in pool.grade(list(rows), list(map(Response, texts)))]
