"""Read a file's records. Its content decides the format, since names often mislead."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, TextIO, cast

from lit_difrl.data.columns import Record
from lit_difrl.data.csv_files import read_csv
from lit_difrl.data.json_files import read_json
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
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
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
            encoding = _encoding_of(head, encoding)
            start = head.decode(encoding, errors="replace").lstrip()
            if "\0" in start[:1024]:
                line = start.partition("\0")[0].count("\n") + 1
                raise UserError(
                    f"{path}, line {line}: found a NUL byte. If this is text, remove it; the only"
                    " binary format that can be read is Parquet"
                )
            text = cast(TextIO, io.TextIOWrapper(binary, encoding))
            if _is_json(path, start):
                yield from read_json(text, str(path))
            else:
                yield from read_csv(text, str(path), columns)
    except UnicodeError:
        raise UserError(
            f"{path}, line {_first_undecodable_line(path, encoding)}: the text is not {encoding}."
            " Save it as UTF-8, or give the source's `encoding` (Excel on Windows writes cp1252)"
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a damaged or unfinished gzip file ({error})") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from None


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def _encoding_of(head: bytes, given: str | None) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if given:
        try:
            "".encode(given)
        except LookupError:
            raise UserError(f"encoding {given!r} is unknown; try cp1252 or utf-8") from None
        return given
    # Every format starts with ASCII, which has a zero byte beside it in UTF-16.
    if head[:4:2] == b"\0\0":
        return "utf-16-be"
    return "utf-16-le" if head[1:4:2] == b"\0\0" else "utf-8"


def _is_json(path: Path, start: str) -> bool:
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if suffixes & {".json", ".jsonl", ".ndjson"}:
        # Only a table with no object in it overrules the name.
        return bool(re.search(r'^[{\[]|\{\s*"', start)) or "," not in start
    return bool(re.match(r'\{\s*"|\[\s*[{\]]', start))


def _first_undecodable_line(path: Path, encoding: str | None) -> int:
    number = 1
    with io.TextIOWrapper(_open(path), encoding, errors="replace") as text:
        while chunk := text.read(_HEAD_BYTES):
            before, found, _ = chunk.partition("\ufffd")
            number += before.count("\n")
            if found:
                break
    return number


def _read_parquet(binary: IO[bytes], name: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(binary).iter_batches(batch_size=256)
        rows = (fields for batch in batches for fields in batch.to_pylist())
        for number, fields in enumerate(rows, 1):
            yield Record(fields, f"{name}, row {number}")
    except pyarrow.ArrowException as error:
        raise UserError(f"{name} is a damaged or unfinished Parquet file ({error})") from None
