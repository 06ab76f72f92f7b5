"""Rows that are given as Python objects: a list of dicts, or a `datasets.Dataset`."""

import datetime
import json
import os
import sys
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

from lit_difrl.data.columns import Record
from lit_difrl.data.json_files import json_record
from lit_difrl.errors import UserError

NAME = "rows"
"""Stands for a file's name, in messages and in the ids of rows that have none."""


class InMemory:
    """Its `repr` is short and tells one set of rows from another, which a `Dataset`'s does not."""

    def __init__(self, rows: Any) -> None:
        if _is_dataset(rows):
            if rows.format["type"] == "custom":
                raise UserError("Source: source has a lazy transform; apply it with `map` instead")
        elif not isinstance(rows, list | tuple):
            raise UserError(
                "Source: source must be a path or name, a list of dicts or a datasets.Dataset"
                f" (one split), not {type(rows).__name__}"
            )
        elif others := [row for row in rows if not isinstance(row, Mapping)]:
            raise UserError(
                f"Source: source must list dicts like {{'question': ...}}, not {others[0]!r:.60}"
            )
        self._rows = rows

    def __repr__(self) -> str:
        return f"<{len(self._rows):,} rows at {id(self._rows):#x}>"

    def records(self) -> Iterator[Record]:
        is_dataset = _is_dataset(self._rows)
        for number, row in enumerate(self._rows.to_list() if is_dataset else self._rows, 1):
            place = f"{NAME}, row {number}"
            yield Record(row, place) if is_dataset else _record(row, place)


def _is_dataset(value: object) -> bool:
    # The import is slow, and whoever holds a Dataset has done it already.
    return "datasets" in sys.modules and isinstance(value, sys.modules["datasets"].Dataset)


def _record(row: Mapping[str, Any], place: str) -> Record:
    """By way of JSON, so that it is the record that a file would give."""
    try:
        return json_record(json.loads(json.dumps(row, default=_as_json)), place)
    except (TypeError, ValueError, RecursionError) as error:
        return Record({}, place, f"the row cannot be stored as JSON: {error}")


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and torch
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time | Decimal | UUID | os.PathLike):
        return str(value)
    raise TypeError(f"it holds the {type(value).__name__} {value!r:.60}")
