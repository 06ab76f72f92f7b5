"""What a samples line carries so that `lit-difrl score` can grade it again in the same way."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from lit_difrl.errors import UserError
from lit_difrl.rewards.code_tests import CodeTests
from lit_difrl.rewards.spec import GraderSpec
from lit_difrl.types import Row

FORMAT_VERSION = 1
_SPEC_FIELDS = [field.name for field in fields(GraderSpec)]  # so never a function's pickle


def grading_record(row: Row) -> dict[str, Any]:
    """The JSON-safe fields `id`, `domain`, `answer` and `grading`, to merge into a samples line."""
    grading = {
        "version": FORMAT_VERSION,
        "graders": [{name: getattr(spec, name) for name in _SPEC_FIELDS} for spec in row.graders],
        "tests": row.tests and row.tests.to_dict(),
        "messages": row.messages,
        "prefill": row.prefill,
        "reference": row.response,
        "columns": json_safe(row.columns),
    }
    return {"id": row.id, "domain": row.domain, "answer": row.answer, "grading": grading}


def json_safe(value: Any) -> Any:
    """NaN becomes null, and values that JSON lacks, such as a Parquet file's dates, become text."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def has_grading_record(line: Mapping[str, Any]) -> bool:
    grading = line.get("grading")
    return isinstance(grading, dict) and {"version", "graders"} <= grading.keys()


def row_from_grading_record(line: Mapping[str, Any]) -> Row:
    if not has_grading_record(line):
        raise UserError("field 'grading' is missing, though the file's first row has it")
    grading = line["grading"]
    if grading["version"] != FORMAT_VERSION:
        raise UserError(
            f"field 'grading' has format version {grading['version']!r}, but this lit-difrl "
            f"reads version {FORMAT_VERSION}. Upgrade lit-difrl."
        )
    try:
        return Row(
            id=str(line.get("id")),
            messages=grading["messages"],
            domain=str(line.get("domain", "math")),
            answer=None if line.get("answer") is None else str(line["answer"]),
            response=grading["reference"],
            tests=grading["tests"] and CodeTests.from_dict(grading["tests"]),
            graders=tuple(map(GraderSpec.parse, grading["graders"])),
            prefill=grading["prefill"],
            columns=grading["columns"],
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"field 'grading' is damaged ({error!r}). Write it again.") from None
