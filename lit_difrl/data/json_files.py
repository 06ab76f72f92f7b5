"""JSON Lines, JSON arrays and runs of indented objects, a record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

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

_CHUNK = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")
_WRAPPER = re.compile(r'\{\s*"(data|rows|records|examples|items)"\s*:\s*(?=\[\s*\{)')
# Not strict: a raw tab or line break inside a string has only one meaning.
_decode = json.JSONDecoder(strict=False).raw_decode


def read_json(text: TextIO, name: str) -> Iterator[Record]:
    start = text.read(_CHUNK).lstrip()
    text.seek(0)
    first_line = start.partition("\n")[0].rstrip()
    spans_lines = first_line.startswith("{") and first_line.endswith(("{", "[", '",'))
    if start.startswith("[") or spans_lines or _WRAPPER.match(start):
        return _Scanner(text, name).records()
    return _read_lines(text, name)


def _read_lines(text: TextIO, name: str) -> Iterator[Record]:
    number = 0
    while line := text.readline(MAX_RECORD_CHARACTERS + 1):
        number += 1
        place = f"{name}, line {number}"
        if len(line) > MAX_RECORD_CHARACTERS:
            raise UserError(f"{place}: {TOO_LARGE}")
        # Files that were joined together have byte order marks in the middle.
        line = line.lstrip("\ufeff").strip()
        if not line:
            continue
        try:
            value, end = _decode(line)
            if line[end:] not in ("", ","):
                raise json.JSONDecodeError("Text after the record", line, end)
        except (ValueError, RecursionError) as error:
            yield Record({}, place, _explain(error))
        else:
            yield _record(value, line, place)


def _record(value: Any, text: str, place: str) -> Record:
    if not isinstance(value, dict):
        return Record({}, place, f'expected an object like {{"question": ...}}, not {brief(value)}')
    if text.count("{") + text.count("[") > MAX_NESTING and too_deep(value):
        return Record({}, place, TOO_DEEP)
    return Record(value, place)


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error}"
    near = brief(error.doc[max(error.pos - 15, 0) : error.pos + 25])
    hint = r"; write each backslash twice, as in \\sqrt" if "escape" in error.msg else ""
    return f"not valid JSON: {error.msg.removesuffix(' at')} near {near}{hint}"


class _Scanner:
    """Walks through JSON that spans lines, holding little more than one record in memory."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[Record]:
        while character := self._peek():
            if wrapper := _WRAPPER.match(self._buffer, self._at):
                self._advance(wrapper.end())
                yield from self._array()
                self._expect("}", f"the rows under {wrapper[1]!r} must be the object's only field")
            elif character == "[":
                yield from self._array()
            else:
                yield self._value()

    def _array(self) -> Iterator[Record]:
        self._advance(self._at + 1)
        while self._peek() not in ("]", ""):
            yield self._value()
            if self._peek() not in ("]", ""):
                self._expect(",", "not valid JSON: a comma is missing before this row")
        self._expect("]", "the file ends before its closing ]; it may be cut short")

    def _value(self) -> Record:
        while True:
            try:
                value, end = _decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                # A value that the buffer cuts short fails at the end, or in its last string.
                cut = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                line = self._line + self._buffer.count("\n", self._at, error.pos)
                if not (cut and self._read_more()):
                    raise UserError(f"{self._name}, line {line}: {_explain(error)}") from None
            except (ValueError, RecursionError) as error:
                raise UserError(f"{self._place}: {_explain(error)}") from None
        record = _record(value, self._buffer[self._at : end], self._place)
        self._advance(end)
        return record

    @property
    def _place(self) -> str:
        return f"{self._name}, line {self._line}"

    def _peek(self) -> str:
        """Move to the next character that is not space and return it, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space is not None
            self._advance(space.end())
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _expect(self, character: str, problem: str) -> None:
        if self._peek() != character:
            raise UserError(f"{self._place}: {problem}")
        self._advance(self._at + 1)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest = self._buffer[self._at :]
        if len(rest) >= MAX_RECORD_CHARACTERS:
            raise UserError(f"{self._place}: {TOO_LARGE}")
        # Doubling keeps the cost of a long record linear.
        more = self._text.read(min(max(_CHUNK, len(rest)), MAX_RECORD_CHARACTERS - len(rest)))
        self._buffer, self._at = rest + more, 0
        return bool(more)
