"""How far `lit-difrl score` agrees with the verdicts that a file was published with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from lit_difrl.cli.score_input import AnsweredRow
from lit_difrl.data.columns import find, fold, folded, is_blank
from lit_difrl.errors import UserError
from lit_difrl.rewards import Grade

_USUAL_COLUMNS = ("published_correct", "expected", "is_correct")
_VERDICTS = {
    **dict.fromkeys(["true", "1", "1.0", "yes", "right", "correct"], True),
    **dict.fromkeys(["false", "0", "0.0", "no", "wrong", "incorrect"], False),
}
_DIFFERENCES_SHOWN = 100


class Agreement:
    """Compares grades with the labels in `column`, or in a usual column that is not `taken`."""

    def __init__(self, column: str | None, taken: Iterable[str]) -> None:
        self._named = column
        taken = set(map(fold, taken))
        self._columns = [column] if column else [x for x in _USUAL_COLUMNS if x not in taken]
        self._counts: Counter[tuple[bool, bool]] = Counter()
        """By label and verdict."""
        self._differences: list[str] = []

    def add(self, entry: AnsweredRow, grade: Grade) -> None:
        label = self._label(entry)
        if label is None or grade.correct is None:
            return
        self._counts[label, grade.correct] += 1
        if label != grade.correct and len(self._differences) < _DIFFERENCES_SHOWN:
            verdict = "right" if grade.correct else f"wrong ({grade.reason or 'no reason given'})"
            gold = f", gold {entry.row.answer!r:.60}" * (entry.row.answer is not None)
            self._differences.append(
                f"  {entry.place}: labelled {'right' if label else 'wrong'}, graded {verdict};"
                f" extracted {grade.extracted!r:.60}{gold}"
            )

    def summary(self) -> dict[str, Any]:
        """The field `labels` of the result, if a graded row had one."""
        counts, labelled = self._counts, self._counts.total()
        if not labelled:
            if self._named:
                raise UserError(f"--column label={self._named}: no graded row has that column")
            return {}
        agreed = counts[True, True] + counts[False, False]
        figures = {"rows": labelled, "agreed": agreed, "agreement": agreed / labelled}
        return {"labels": figures | {"missed": counts[True, False], "paid": counts[False, True]}}

    def lines(self) -> Iterator[str]:
        different = self._counts[True, False] + self._counts[False, True]
        if different:
            yield f"{different:,} of {self._counts.total():,} rows differ from their label:"
            yield from self._differences
        if unlisted := different - len(self._differences):
            yield f"  and {unlisted:,} more; --out writes every row"

    def _label(self, entry: AnsweredRow) -> bool | None:
        fields = folded(entry.fields)
        if not self._named and {"extracted", "failure"} <= fields.keys():
            fields.pop("is_correct", None)  # `--out` wrote it.
        for column in self._columns:
            if is_blank(value := find(fields, column)):
                continue
            label = _VERDICTS.get(str(value).strip().lower())
            if label is None and self._named:
                raise UserError(
                    f"{entry.place}: field {column!r} is {value!r:.40}; a label is true or false,"
                    " or 1 or 0"
                )
            if label is None:  # It holds something else, whose 0s and 1s are no labels either.
                self._columns, self._counts, self._differences = [], Counter(), []
            return label
        return None
