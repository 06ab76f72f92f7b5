"""`lit-difrl score`: grade responses that a file already holds. Nothing here imports torch."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from lit_difrl.cli.score_input import AnsweredRow, read_entries
from lit_difrl.cli.score_labels import Agreement
from lit_difrl.data.source import Source
from lit_difrl.display.text import printable
from lit_difrl.errors import UserError
from lit_difrl.rewards import Grade, GraderPool, GraderSpec
from lit_difrl.rewards.grading import OVERLONG_PROMPT
from lit_difrl.rewards.regrading import has_grading_record, json_safe
from lit_difrl.rewards.spec import BUILT_IN
from lit_difrl.rewards.tally import Tally
from lit_difrl.runs.files import open_whole

_ROWS_AT_ONCE = 2048
_EXAMPLES_SHOWN = 3
_REASONS_SHOWN = 10


def main(argv: list[str]) -> None:
    options = _parser().parse_args(argv)
    if options.out and options.out.resolve() == options.file.resolve():
        raise UserError(f"--out would overwrite {options.file}; give it another name")
    columns = dict(map(_column, options.column))
    agreement = Agreement(columns.pop("label", None), taken=columns.values())
    source = Source(
        source=str(options.file),
        graders=[_grader(text) for text in options.grader] or None,
        columns={**columns} or None,
        encoding=options.encoding,
        decimal=options.decimal,
    )
    total = Tally()
    groups: dict[str, dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
    failures: list[str] = []
    reasons: Counter[str] = Counter()
    output = _output(options.out) if options.out else nullcontext()
    with GraderPool(options.workers) as pool, output as out:
        for entry, grade in _graded(pool, read_entries(source, _warn)):
            for tally in (total, *(groups[kind][name] for kind, name in _groups(entry))):
                tally.add(f"{entry.fields.get('set')}/{entry.row.id}", grade)
            agreement.add(entry, grade)
            if grade.reason:
                reasons[grade.reason] += 1
            if grade.failure and len(failures) < _EXAMPLES_SHOWN:
                failures.append(f"{entry.place}: {grade.failure}")
            if out:
                print(json.dumps(_with_grade(entry.fields, grade)), file=out)
        if not total.graded:
            raise UserError(_why_nothing_was_graded(options.file, failures))
        labels = agreement.summary()
    for line in agreement.lines():
        _warn(line)
    if failures:
        _warn(f"a grader failed on {total.failures:,} of {total.rows:,} rows, such as")
        for failure in failures:
            _warn(f"  {failure}")
    why = {"reasons": dict(reasons.most_common(_REASONS_SHOWN))}
    print(json.dumps(total.summary() | why | labels | groups, default=Tally.summary))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lit-difrl score",
        description="Grade rows that already have a response, and print one JSON object.",
    )
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a data file, or a samples file of a run")
    add(
        "--grader",
        action="append",
        default=[],
        metavar="NAME",
        help=f"{', '.join(BUILT_IN)}, the import path of your own, or a mapping such as"
        " '{class_path: my.f, weight: 0.5}'. Repeat it to combine graders."
        " By default, the one that fits each row",
    )
    add("--out", type=Path, metavar="GRADED.jsonl", help="write each row back with its grade")
    add(
        "--column",
        action="append",
        default=[],
        metavar="FIELD=COLUMN",
        help="read a field from another column, such as response=solution, or label=is_right"
        " for verdicts to compare with",
    )
    add("--encoding", help="of a text file that is not UTF-8, UTF-16 or UTF-32, such as cp1252")
    add("--decimal", choices=["point", "comma"], help="the decimal mark of numeric answers")
    add("--workers", type=int, metavar="N", help="grading processes; by default one for each CPU")
    return parser


def _grader(text: str) -> GraderSpec:
    if not text.lstrip().startswith("{"):
        return GraderSpec(text)
    import yaml

    try:
        return GraderSpec.parse(yaml.safe_load(text))
    except yaml.YAMLError:
        raise UserError(f"--grader {text!r} is neither a name nor a YAML mapping") from None


def _column(text: str) -> tuple[str, str]:
    field, _, column = text.partition("=")
    if not (field and column):
        raise UserError(f"--column takes FIELD=COLUMN, such as response=solution, not {text!r}")
    return field, column


def _graded(
    pool: GraderPool, entries: Iterator[AnsweredRow]
) -> Iterator[tuple[AnsweredRow, Grade]]:
    unparsable: dict[str, None] = {}
    while chunk := list(itertools.islice(entries, _ROWS_AT_ONCE)):
        rows = [entry.row for entry in chunk]
        maths = (row for row in rows if any(spec.name == "math" for spec in row.graders))
        unparsable |= dict.fromkeys(pool.unparsable_answers(r.answer for r in maths if r.answer))
        grades = pool.grade(rows, [entry.response for entry in chunk])
        for entry, grade in zip(chunk, grades, strict=True):
            unanswered = entry.fields.get("stop_reason") == "overlong_prompt" and entry.row.graders
            yield entry, OVERLONG_PROMPT if unanswered else grade
    if unparsable:
        shown = ", ".join(f"{answer!r:.60}" for answer in list(unparsable)[:_EXAMPLES_SHOWN])
        _warn(
            f"{len(unparsable):,} gold answers do not parse as maths, so were compared as text,"
            f" such as {shown}"
        )


def _groups(entry: AnsweredRow) -> Iterator[tuple[str, str]]:
    yield "domains", entry.row.domain
    if has_grading_record(entry.fields) and {"set", "decoding"} <= entry.fields.keys():
        yield "sets", "{set}/{decoding}".format_map(entry.fields)


def _with_grade(fields: dict[str, Any], grade: Grade) -> dict[str, Any]:
    # In a data file such as AQuA, `correct` is read as the gold answer.
    verdict = "correct" if has_grading_record(fields) else "is_correct"
    return json_safe(fields) | {
        "reward": grade.reward,
        verdict: grade.correct,
        "extracted": grade.extracted,
        "reason": grade.reason,
        "failure": grade.failure,
    }


@contextmanager
def _output(path: Path) -> Iterator[Any]:
    # A device or pipe, such as /dev/stdout, must be written to and not replaced.
    in_place = path.exists() and not path.is_file()
    try:
        with path.open("w", encoding="utf-8") if in_place else open_whole(path.resolve()) as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None


def _why_nothing_was_graded(file: Path, failures: list[str]) -> str:
    if failures:
        return "\n".join(["No row was graded, because the grader failed:", *failures])
    return (
        f"No row of {file} can be graded: none has an answer or tests that its grader can use."
        " Name the answer's column with --column answer=NAME, or choose a grader with --grader."
    )


def _warn(message: str) -> None:
    print(printable(message), file=sys.stderr)
