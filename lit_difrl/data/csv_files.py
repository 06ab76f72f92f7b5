"""CSV and TSV as spreadsheets save them: any delimiter, titles above the header, blank rows."""

import contextlib
import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from lit_difrl.data.columns import MAX_RECORD_CHARACTERS, Record, brief, fold
from lit_difrl.errors import UserError

log = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 50
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_USUAL_COLUMNS = {
    *("question", "problem", "prompt", "messages", "conversations", "question_content"),
    *("answer", "ground_truth_answer", "response", "chosen", "test_list", "final_answer"),
}
# Each counts half, so that a title such as "Instruction" does not outrank a header.
_COMMON_WORDS = {"turns", "instruction", "input", "output", "instances", "puzzle", "nums"}


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def read_csv(lines: Iterable[str], name: str, columns: Collection[str]) -> Iterator[Record]:
    """`lines` are read more than once."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    if not any(line.strip() for line in top):
        return
    header = _find_header(top, name, _USUAL_COLUMNS | {fold(column) for column in columns})
    names = [cell.strip() for cell in header.cells]
    needed = max(index for index, column in enumerate(names) if column) + 1
    # Space around a value belongs to it, unless the header shows that the file is padded.
    padded = names != header.cells
    unquoted = header.delimiter == "\t" and _is_unquoted(lines, header, name)
    reader = csv.reader(
        islice(lines, header.line, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=padded,
        strict=True,
    )
    while True:
        place = f"{name}, line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(
                f'{place}: {error}. A value that starts with " must end with one, and have each "'
                " inside it doubled"
            ) from None
        if cells is None:
            return
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) or stripped == names:
            continue
        if len(cells) < needed or any(stripped[len(names) :]):
            problem = (
                f"{len(cells)} cells under a header of {len(names)}, from {brief(cells[0])}. Quote"
                f" values that hold {header.delimiter!r}, and remove lines that are not rows"
            )
            yield Record({}, place, problem)
            continue
        pairs = zip(names, stripped if padded else cells, strict=False)
        yield Record({k: v for k, v in pairs if k}, place, delimiter=header.delimiter)


def _is_unquoted(lines: Iterable[str], header: _Header, name: str) -> bool:
    """Whether a tab-separated file's quotes are text. Excel and pandas quote, but most do not."""
    if '"' in next(islice(lines, header.line - 1, None)):
        return False
    stray = quoted = ragged = False
    for line in filter(str.strip, islice(lines, header.line, None)):
        ragged |= line.count("\t") != len(header.cells) - 1
        for cell in line.split("\t") if '"' in line else ():
            whole = bool(_QUOTED.fullmatch(cell.strip()))
            quoted, stray = quoted or whole, stray or ('"' in cell and not whole)
    if stray and (ragged or len(header.cells) == 1):
        # These may be the halves of quoted cells that hold a tab or a line break.
        with contextlib.suppress(csv.Error):
            deque(csv.reader(islice(lines, header.line, None), delimiter="\t", strict=True), 0)
            return False
    if stray and quoted:
        log.warning("%s: some quotes do not enclose a cell, so all are kept as text", name)
    return stray


def _find_header(top: list[str], name: str, known: set[str]) -> _Header:
    """The first line that names the most known columns.

    `csv.Sniffer` finds no header below a title, and refuses a file of one column.
    """
    # A header of one column holds no delimiter, and the first then wins.
    delimiters = "\t" * (".tsv" in name.lower()) + _DELIMITERS
    candidates = [
        _Header(number, delimiter, next(csv.reader([line[:100_000]], delimiter=delimiter), []))
        for number, line in enumerate(top, 1)
        for delimiter in delimiters
    ]

    def known_in(header: _Header) -> float:
        names = {fold(cell.strip(' "')) for cell in header.cells}
        return len(names & known) + len(names & _COMMON_WORDS - known) / 2

    header = max(candidates, key=known_in)
    if not known_in(header):
        first = next(line.strip() for line in top if line.strip())
        raise UserError(
            f"{name}: found no header with a question, problem, prompt or messages column; the"
            f" file starts with {brief(first)}. Add a header, or name the column with"
            " `columns: {question: NAME}`"
        )
    if any(cell.startswith(' "') for cell in header.cells):
        cells = [" " + cell.strip(' "') for cell in header.cells]
        header = header._replace(cells=cells)
    repeated = [c for c, n in Counter(map(str.strip, header.cells)).items() if c and n > 1]
    if repeated:
        raise UserError(f"{name}, line {header.line}: two columns are called {repeated[0]!r}")
    if any(line.strip(_DELIMITERS + " \n") for line in top[: header.line - 1]):
        log.warning("%s: skipped the text above the header, which is line %d", name, header.line)
    return header
