"""A source's rows, each built from the table when it is asked for."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import overload

import numpy as np

from lit_difrl.data import templates
from lit_difrl.data.answers import as_text
from lit_difrl.data.chats import Turns
from lit_difrl.data.columns import fold, keyword
from lit_difrl.data.items import Gold, Item, code_fields
from lit_difrl.data.source import RowFormat, Source, given_settings, overlay, row_format
from lit_difrl.data.table import Table
from lit_difrl.rewards import GraderSpec
from lit_difrl.rewards.code_tests import TEST_FIELDS, CodeTests, tests_from_record
from lit_difrl.types import Row

_DEFAULT_GRADERS = {Gold.ANSWER: "math", Gold.LETTER: "choice", Gold.TESTS: "code"}
_DEFAULT_GRADERS |= {Gold.COUNTDOWN: "countdown", Gold.SUDOKU: "sudoku"}
_ANSWERS = (Gold.ANSWER, Gold.LETTER, Gold.STRUCTURE)
_NEEDS = {"math": _ANSWERS, "choice": _ANSWERS, "exact": _ANSWERS, "code": (Gold.TESTS,)}


class Rows(Sequence[Row]):
    """The rows of one source, in the file's order."""

    def __init__(self, name: str, source: Source, table: Table) -> None:
        self.name, self.source, self.table = name, source, table
        self.domains = table.summary.domains
        shared = _with_pickled_graders(row_format(source))
        own = {keyword(d): _with_pickled_graders(f) for d, f in (source.domains or {}).items()}
        self.formats = {d: overlay(shared, own.get(d, RowFormat())) for d in self.domains}
        self._columns = frozenset(table.summary.columns)
        self._kind_of_row = table.index["domain"].astype(np.int64) * len(Gold) + table.index["gold"]
        self._graders = {
            kind: self._choose_graders(self.domains[kind // len(Gold)], Gold(kind % len(Gold)))
            for kind in np.flatnonzero(np.bincount(self._kind_of_row)).tolist()
        }
        settings = [given_settings(self.formats[domain]) for domain in self.domains]
        self.fingerprint = digest([table.summary.fingerprint, repr(settings)])
        """Changes with what the rows say, and not with where their file is."""

    @property
    def grader_specs(self) -> list[GraderSpec]:
        return [spec for specs in self._graders.values() for spec in specs]

    def graded_by(self, name: str | None = None) -> np.ndarray:
        """A mask of the rows that have that grader, or any."""
        kinds = [
            kind
            for kind, specs in self._graders.items()
            if any(name in (None, spec.name) for spec in specs)
        ]
        return np.isin(self._kind_of_row, kinds)

    def why_ungradable(self) -> str | None:
        """None if any row has a grader, or if the source's settings ask for none."""
        declined = all(form.graders == [] for form in self.formats.values())
        if declined or keyword(self.source.domain or "") == "chat" or self.grader_specs:
            return None
        return (
            f"none of its {len(self):,} rows can be graded, since none has an answer or tests that"
            f" a grader fits. Its columns are {', '.join(self.table.summary.columns[:30])}. Name"
            " the answer's with `columns: {answer: NAME}`, or set `graders` ([] for none)"
        )

    def in_domains(self, domains: Collection[str]) -> np.ndarray:
        """A mask of the rows in any of those domains."""
        return np.array([domain in domains for domain in self.domains])[self.table.index["domain"]]

    def __len__(self) -> int:
        return len(self.table)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        numbers = range(len(self))[index]
        return self._row(numbers) if isinstance(numbers, int) else list(map(self._row, numbers))

    def _row(self, number: int) -> Row:
        item = self.table[number]
        form = self.formats[item.domain]
        graders = self._graders[int(self._kind_of_row[number])]
        columns, answer, tests, prefill = item.columns, item.answer, None, form.prefill
        if item.gold == Gold.TESTS:
            fields = code_fields(columns)
            tests = tests_from_record(fields)
            if fields["ground_truth"] and any(spec.name not in _NEEDS for spec in graders):
                answer = as_text(fields["ground_truth"])  # One's own grader may run them itself.
            prefill = as_text(fields.get("prefix", "")) if prefill is None else prefill
            columns = {k: v for k, v in columns.items() if fold(k) not in TEST_FIELDS}
        if item.choices:
            columns = columns | {"choices": item.choices}
        return Row(
            id=item.id or f"{self.name}:{number + 1}",
            messages=self._messages(item, form, tests),
            domain=item.domain,
            answer=answer,
            response=item.response,
            chosen=item.chosen,
            rejected=item.rejected,
            tests=tests,
            graders=graders,
            max_new_tokens=form.max_new_tokens,
            prefill=prefill or "",
            chat_options=dict(form.chat_options or {}),
            columns=columns,
        )

    def _messages(self, item: Item, form: RowFormat, tests: CodeTests | None) -> Turns:
        if not item.turns:
            return []
        *history, last = item.turns
        system = [history.pop(0)] if history and history[0]["role"] == "system" else []
        if form.system is not None:
            system = [{"role": "system", "content": form.system}]
        template = form.template or templates.default_template(item, tests)
        shots = []
        for shot in form.few_shot or ():
            question = templates.fill(
                form.template or "{question}", shot.question, None, {}, self._columns
            )
            shots.append({"role": "user", "content": question})
            shots.append({"role": "assistant", "content": shot.response})
        held = {"response": item.response, "chosen": item.chosen, "rejected": item.rejected}
        held |= dict.fromkeys(("problem", "prompt"), last["content"])
        values = {k: v for k, v in held.items() if k in self._columns} | item.columns
        content = templates.fill(template, last["content"], item.choices, values, self._columns)
        return [*system, *shots, *history, {"role": last["role"], "content": content}]

    def _choose_graders(self, domain: str, gold: Gold) -> tuple[GraderSpec, ...]:
        chosen = self.formats[domain].graders
        if chosen is None:
            # A chat row's answer is a reference text, and science is graded by letter.
            ungraded = domain in ("chat", "science", "code") and gold == Gold.ANSWER
            chosen = [] if ungraded or gold not in _DEFAULT_GRADERS else [_DEFAULT_GRADERS[gold]]
        specs = map(GraderSpec.parse, chosen)
        return tuple(spec for spec in specs if gold in _NEEDS.get(spec.name, Gold))


def _with_pickled_graders(form: RowFormat) -> RowFormat:
    """A function's `repr` holds its address, so the fingerprint needs its spec in its place."""
    graders = []
    for given in form.graders or ():
        named = given.values() if isinstance(given, Mapping) else [given]
        graders.append(GraderSpec.parse(given) if any(map(callable, named)) else given)
    return form if graders == list(form.graders or ()) else replace(form, graders=graders)


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:16]
