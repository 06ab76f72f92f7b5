"""Read a file's records. Its content decides the format, since names often mislead."""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from lit_difrl.data.columns import MAX_RECORD_CHARACTERS, TOO_LARGE, Record
from lit_difrl.data.csv_files import read_csv
from lit_difrl.data.json_files import is_json_lines, read_json, read_json_lines
from lit_difrl.errors import UserError

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".gz")

_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"BZh9": "compressed with bzip2; unpack it, or use gzip",
    b"%PDF": "a PDF; use JSON, JSON Lines, CSV, TSV or Parquet",
    b"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
    b"<!DOCTYPE": "a web page; download the raw file instead",
}
_HEAD_BYTES = 2**16


def read_file(
    path: Path, encoding: str | None = None, columns: Collection[str] = ()
) -> Iterator[Record]:
    """The records of a JSON, JSON Lines, CSV, TSV or Parquet file, gzipped or not.

    `columns` are the user's own names, which help to find a CSV file's header.
    """
    try:
        with _open(path) as binary:
            head = binary.read(_HEAD_BYTES)
            binary.seek(0)
            for magic, what in _UNREADABLE.items():
                if head.startswith(magic):
                    raise UserError(f"{path} is {what}")
            if head.startswith(b"PAR1"):
                yield from _read_parquet(binary, str(path))
                return
            # The bytes can only show which Unicode they are, so `encoding` covers all the rest.
            detected = json.detect_encoding(head)
            encoding = encoding if encoding and detected == "utf-8" else detected
            try:
                text = io.TextIOWrapper(binary, encoding)
            except LookupError:
                raise UserError(f"encoding {encoding!r} is unknown; try cp1252 or utf-8") from None
            start = head.decode(encoding, errors="replace").lstrip()
            if "\0" in start[:1024]:
                line = start.partition("\0")[0].count("\n") + 1
                raise UserError(
                    f"{path}, line {line}: found a NUL byte. If this is text, remove it; the only"
                    " binary format that can be read is Parquet"
                )
            if not _is_json(path, start):
                yield from read_csv(_Lines(text, path), str(path), columns)
            elif is_json_lines(start):
                yield from read_json_lines(_Lines(text, path), str(path))
            else:
                yield from read_json(text.read(), str(path))
    except UnicodeError:
        raise UserError(
            f"{path}, line {_first_undecodable_line(path, encoding)}: the text is not {encoding}."
            " Save it as UTF-8, or give the source's `encoding` (Excel on Windows writes cp1252)"
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a damaged or unfinished gzip file ({error})") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from None


def arrow_records(batches: Iterable[Any], name: str) -> Iterator[Record]:
    rows = (fields for batch in batches for fields in _arrow_rows(batch))
    return (Record(fields, f"{name}, row {number}") for number, fields in enumerate(rows, 1))


def _arrow_rows(batch: Any) -> list[dict[str, Any]]:
    rows = batch.to_pylist()
    for column in (column for column in batch.schema if "arrow.json" in str(column.type)):
        for row in rows:
            row[column.name] = _with_json_read(row[column.name], column.type)
    return rows


def _with_json_read(value: Any, kind: Any) -> Any:
    """Arrow gives a value of its JSON type as text, at any depth."""
    if isinstance(value, dict):
        return {key: _with_json_read(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_read(item, kind.value_type) for item in value]
    if value is not None and getattr(kind, "extension_name", None) == "arrow.json":
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


@dataclass
class _Lines:
    """The lines of a file, from its start each time that they are iterated."""

    text: IO[str]
    path: Path

    def __iter__(self) -> Iterator[str]:
        self.text.seek(0)
        lines = iter(lambda: self.text.readline(MAX_RECORD_CHARACTERS + 1), "")
        for number, line in enumerate(lines, 1):
            if len(line) > MAX_RECORD_CHARACTERS:
                raise UserError(f"{self.path}, line {number}: {TOO_LARGE}")
            # Files that were joined together have byte order marks in the middle.
            yield line.lstrip("\ufeff")


def _is_json(path: Path, start: str) -> bool:
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if suffixes & {".json", ".jsonl", ".ndjson"}:
        # Only a table with no object in it overrules the name.
        return bool(re.search(r'^[{\[]|\{\s*"', start)) or "," not in start
    return bool(re.match(r'\{\s*"|\[\s*[{\]]', start))


def _first_undecodable_line(path: Path, encoding: str | None) -> int:
    with io.TextIOWrapper(_open(path), encoding, errors="replace") as text:
        return next((n for n, line in enumerate(text, 1) if "\ufffd" in line), 1)


def _read_parquet(binary: IO[bytes], name: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        yield from arrow_records(pyarrow.parquet.ParquetFile(binary).iter_batches(256), name)
    except pyarrow.ArrowException as error:
        raise UserError(f"{name} is a damaged or unfinished Parquet file ({error})") from None
