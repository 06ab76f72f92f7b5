"""JSON Lines, JSON arrays and runs of indented objects."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from lit_difrl.data.columns import (
    MAX_NESTING,
    MAX_RECORD_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    Record,
    brief,
    too_deep,
)
from lit_difrl.errors import UserError

_VALUE = re.compile(r"[^\s\ufeff]")
_WRAPPER = re.compile(r'\{\s*"(data|rows|records|examples|items)"\s*:\s*\[\s*\{')
_TRAILING_COMMA = re.compile(r",(?=\s*\]\s*(\}\s*)?\Z)")
# Not strict: a raw tab or line break inside a string has only one meaning.
_decoder = json.JSONDecoder(strict=False)


def is_json_lines(start: str) -> bool:
    first_line = start.partition("\n")[0].rstrip()
    spans_lines = first_line.startswith("{") and first_line.endswith(("{", "[", '",'))
    return not (start.startswith("[") or spans_lines or _WRAPPER.match(start))


def read_json_lines(lines: Iterable[str], name: str) -> Iterator[Record]:
    for number, line in enumerate(map(str.strip, lines), 1):
        if line:
            place = f"{name}, line {number}"
            shallow = line.count("{") + line.count("[") <= MAX_NESTING  # spares most rows a walk
            try:
                yield json_record(_decoder.decode(line.removesuffix(",")), place, shallow)
            except (ValueError, RecursionError) as error:
                yield Record({}, place, _explain(error))


def read_json(text: str, name: str) -> Iterator[Record]:
    for number, value in enumerate(_rows(_TRAILING_COMMA.sub("", text), name), 1):
        place, limit = f"{name}, row {number}", MAX_RECORD_CHARACTERS
        if len(text) > limit and len(json.dumps(value, ensure_ascii=False)) > limit:
            raise UserError(f"{place}: {TOO_LARGE}")
        yield json_record(value, place)


def json_record(value: Any, place: str, shallow: bool = False) -> Record:
    if not isinstance(value, dict):
        return Record({}, place, f'expected an object like {{"question": ...}}, not {brief(value)}')
    return Record(value, place) if shallow or not too_deep(value) else Record({}, place, TOO_DEEP)


def _rows(text: str, name: str) -> Iterator[Any]:
    """Each value at the top of the text is a row, an array of rows, or such an array's wrapper."""
    end = 0
    while start := _VALUE.search(text, end):
        try:
            value, end = _decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, getattr(error, "pos", start.start())) + 1
            raise UserError(f"{name}, line {line}: {_explain(error)}") from None
        if wrapper := _WRAPPER.match(text, start.start()):
            if len(value) > 1:
                raise UserError(f"{name}: {wrapper[1]!r} must be its object's only field")
            value = value[wrapper[1]]
        yield from value if isinstance(value, list) else [value]


def _explain(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return TOO_DEEP if isinstance(error, RecursionError) else f"not valid JSON: {error}"
    near = brief(error.doc[max(error.pos - 15, 0) : error.pos + 25])
    hint = r"; write each backslash twice, as in \\sqrt" if "escape" in error.msg else ""
    hint += "; it may be cut short" if error.pos == len(error.doc) else ""
    return f"not valid JSON: {error.msg.removesuffix(' at')} near {near}{hint}"
