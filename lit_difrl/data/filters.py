"""A source's `where`: which records to keep."""

from collections.abc import Callable
from typing import Any

from lit_difrl.data.answers import as_text
from lit_difrl.data.columns import find, is_blank
from lit_difrl.errors import UserError


class Filter:
    """Each column must equal a value, be one of a list, or lie in `{from: ..., to: ...}`."""

    def __init__(self, where: dict[str, Any]) -> None:
        self.tests = {
            column: _test(column, wanted) for column, wanted in where.items() if wanted is not None
        }

    def keeps(self, fields: dict[str, Any]) -> bool:
        return all(
            test(_plain(column, find(fields, column))) for column, test in self.tests.items()
        )


def _test(column: str, wanted: Any) -> Callable[[str], bool]:
    if not isinstance(wanted, dict):
        values = wanted if isinstance(wanted, list) else [wanted]
        return {_plain(column, value) for value in values}.__contains__
    if not wanted or wanted.keys() - {"from", "to"}:
        raise UserError(f"where.{column}: a range is like {{from: 3, to: 5}}, not {wanted}")
    low, high = (_plain(column, wanted.get(end)) for end in ("from", "to"))
    return lambda value: bool(value) and _in_order(low, value) and _in_order(value, high, True)


def _in_order(first: str, second: str, to_its_end: bool = False) -> bool:
    """As numbers if both are, and else as text, where `to: 2025-05` takes in all of that May."""
    if not (first and second):
        return True
    try:
        return float(first) <= float(second)
    except ValueError:
        return (first[: len(second)] if to_its_end else first) <= second


def _plain(column: str, value: Any) -> str:
    """Case does not count, and MATH's "Level 3" is level 3."""
    text = "" if is_blank(value) else as_text(value).strip().lower()
    return text.removeprefix(f"{column.lower()} ")
