"""What `lit-difrl score` reads: a data file with responses, or a samples file of a run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lit_difrl.data import lookup
from lit_difrl.data.columns import Record, find, folded, is_blank
from lit_difrl.data.files import read_file
from lit_difrl.data.source import Source
from lit_difrl.errors import UserError
from lit_difrl.rewards import GraderSpec, Response, Row
from lit_difrl.rewards.regrading import has_grading_record, row_from_grading_record
from lit_difrl.rewards.spec import BUILT_IN

_SHIPPED = {*BUILT_IN, *BUILT_IN.values(), *lookup.GRADERS.values()}


class AnsweredRow(NamedTuple):
    row: Row
    response: Response
    fields: dict[str, Any]
    """The record as its file holds it."""
    place: str


def read_entries(source: Source, warn: Callable[[str], None]) -> Iterator[AnsweredRow]:
    path = Path(source.name)
    if not path.is_file():
        raise UserError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    first = next(_records(source), None)
    if first is not None and has_grading_record(first.fields):
        pairs = _sample_rows(source)
    else:
        # Imported here because a samples file needs none of it.
        from lit_difrl.data.loading import SKIP_HINT, load_rows

        if first and {"origin", "round_count"} <= first.fields.keys() and not source.graders:
            warn(f"{path} does not record its run's graders; name them with --grader")
        try:
            rows = load_rows(source, need_prompt=False, warn=warn)
        except UserError as error:  # `score` has no such setting: it grades every row or none.
            raise UserError(str(error).removesuffix(SKIP_HINT)) from None
        pairs = zip(_records(source), rows, strict=True)
    mapped = (source.columns or {}).get("response")
    columns = [mapped] if isinstance(mapped, str) else ["response", "completion"]
    for record, row in pairs:
        yield AnsweredRow(row, _response(record, row, columns), record.fields, record.place)


def _records(source: Source) -> Iterator[Record]:
    for record in read_file(Path(source.name), source.encoding, source.mapped_columns):
        if record.problem:
            raise UserError(f"{record.place}: {record.problem}")
        if not all(map(is_blank, record.fields.values())):
            yield record


def _sample_rows(source: Source) -> Iterator[tuple[Record, Row]]:
    """Rows with their recorded graders, or with those of `--grader` in their place.

    Importing a grader runs its code, so a file's word is not enough for any but this package's.
    To name a recorded grader of one's own is to allow it, with the recorded weights.
    """
    if set(source.columns or ()) - {"response"}:
        raise UserError(f"{source.name} is a samples file, so --column can only name response")
    named = tuple(map(GraderSpec.parse, source.graders or ()))
    recorded = {spec.name for _, row in _recorded_rows(source) for spec in row.graders}
    foreign = sorted(name for name in recorded if name not in _SHIPPED)
    if any(spec != GraderSpec(spec.name) or spec.name not in foreign for spec in named):
        return ((record, replace(row, graders=named)) for record, row in _recorded_rows(source))
    if unnamed := [name for name in foreign if GraderSpec(name) not in named]:
        raise UserError(
            f"{source.name} was graded by {', '.join(map(repr, unnamed))}, and a file alone"
            " cannot make score import code. If you trust it, name each with --grader NAME;"
            " or name another grader to use instead."
        )
    return _recorded_rows(source)


def _recorded_rows(source: Source) -> Iterator[tuple[Record, Row]]:
    for record in _records(source):
        try:
            row = row_from_grading_record(record.fields)
        except UserError as error:
            raise UserError(f"{record.place}: {error}") from None
        yield record, row


def _response(record: Record, row: Row, columns: list[str]) -> Response:
    fields = folded(record.fields)
    text = None if has_grading_record(fields) else row.response
    if text is None:
        # An empty response is a wrong answer, though to the readers it is none at all.
        texts = (find(fields, column) for column in columns)
        text = next((each for each in texts if isinstance(each, str)), None)
    if text is None:
        present = ", ".join(f"{name!r:.40}" for name in itertools.islice(record.fields, 20))
        raise UserError(
            f"{record.place}: field {columns[0]!r} is missing or null; the row has {present}."
            " If the responses are in another column, name it with --column response=NAME"
        )
    tokens, rounds = fields.get("tokens"), fields.get("round_count")
    return Response(
        text,
        truncated=fields.get("stop_reason") == "length",
        tokens=tokens if isinstance(tokens, int) else len(_integers(fields.get("token_ids"))),
        rounds=rounds if isinstance(rounds, int) else len(set(_integers(fields.get("rounds")))),
    )


def _integers(value: object) -> list[int]:
    return [each for each in value if isinstance(each, int)] if isinstance(value, list) else []
