"""Rows that load, but may not say what their author meant. They are kept, with a warning."""

from collections import Counter

from lit_difrl.data.columns import Record
from lit_difrl.data.items import Gold

_NO_GOLD = "have no answer or tests, unlike the others, and count as ungraded"
_TOTAL = "look like a spreadsheet's total, not a question"
_LOST_BACKSLASH = (
    r"hold a backspace or form feed, which is how JSON reads \boxed and \frac unless each"
    " backslash is written twice"
)


class RowWarnings:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._any_gold = False

    def add(self, warning: str, example: str) -> None:
        self._counts[warning] += 1
        self._first.setdefault(warning, example)

    def inspect(
        self, record: Record, question: str, answer: str | None, gold: Gold, domain: str | None
    ) -> None:
        """`domain` is the one that the record or its source names, if any."""
        text = question + (answer or "")
        if "\b" in text or "\f" in text:
            self.add(_LOST_BACKSLASH, record.place)
        if record.delimiter and question.strip(": ").lower() in ("total", "grand total", "sum"):
            self.add(_TOTAL, record.place)
        if gold:
            self._any_gold = True
        elif domain != "chat":
            self.add(_NO_GOLD, record.place)

    def notes(self) -> list[str]:
        return [
            f"{count:,} rows {warning}. The first is {self._first[warning]}"
            for warning, count in self._counts.items()
            if self._any_gold or warning != _NO_GOLD
        ]
