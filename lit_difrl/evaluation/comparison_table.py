"""A comparison's figures as a table on the terminal, and as a file in a run folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from lit_difrl.display.numbers import count, difference
from lit_difrl.display.tables import print_table
from lit_difrl.evaluation.comparison import Figures
from lit_difrl.runs.files import COMPARISON_JSON


def print_comparison(data: str, table: Sequence[Figures], batch: int = 1) -> None:
    """A column that would say nothing is left out."""
    names = {}
    if len({row.model for row in table}) > 1 or not table[0].decoding:
        names["Model"] = [row.model for row in table]
    if any(row.decoding for row in table):
        names["Decoding"] = [row.decoding for row in table]
    figures = {}
    if any(row.accuracy is not None for row in table):
        figures["Accuracy"] = list(map(_accuracy, table))
        if any(row.difference is not None for row in table):
            figures["Difference (95%)"] = list(map(_difference, table))
        if any(row.truncated for row in table):  # A response that is cut off is seldom right.
            figures["Truncated"] = [f"{row.truncated:.0%}" for row in table]
    figures |= {
        "Identical": [f"{row.identical:.1%}" for row in table],
        "Tokens a forward": [f"{row.tokens_per_forward:.2f}" for row in table],
        "Seconds": [f"{row.seconds:.1f}" for row in table],
        "Tokens/s": [f"{row.tokens_per_second:.1f}" for row in table],
        "Speed-up": [f"{row.speedup:.2f}×" for row in table],
    }
    title = f"{count(table[0].prompts, 'prompt')} of {data}, {batch} at a time"
    title = title if "Model" in names else f"{table[0].model}: {title}"
    columns = names | figures
    print_table(title, list(columns), zip(*columns.values(), strict=True), labels=len(names))


def save_comparison(folder: Path, step: int, data: str, table: Sequence[Figures]) -> None:
    COMPARISON_JSON.write(folder, step=step, set=data, rows=list(map(asdict, table)))


def read_comparison(folder: Path, step: int) -> tuple[str, list[Figures]] | None:
    """The set's name and the table, if the run has them for the model of this step."""
    saved = COMPARISON_JSON.read(folder)
    try:
        table = [Figures(**row) for row in saved["rows"]]
        return (saved["set"], table) if table and saved["step"] == step else None
    except (KeyError, TypeError):
        return None


def _difference(row: Figures) -> str:
    if row.difference is None or row.difference_low is None or row.difference_high is None:
        return "–"
    return difference(row.difference, row.difference_low, row.difference_high)


def _accuracy(row: Figures) -> str:
    if row.accuracy is None:
        return "–"
    error = "" if row.standard_error is None else f" ± {100 * row.standard_error:.1f}"
    return f"{row.accuracy:.1%}{error}"
