"""`metrics.csv`: one row a step, across resumes. Lightning's own logger starts its file anew."""

from __future__ import annotations

import csv
import io
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from lit_difrl.runs.files import METRICS, metric_rows, write_whole

log = logging.getLogger(__name__)

Cells = dict[str, str]


class MetricsFile(Logger):
    """Writes nothing until `open`. Rows that cannot be written wait for the next `save`."""

    name = version = ""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._columns: list[str] = []
        self._unsettled: dict[int, Cells] = {}
        """The file's last row, which may still grow, and those that are not written yet."""
        self._settled_bytes, self._settled_step = 0, -1
        self._changed = self._failing = False

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    def open(self, after_step: int | None) -> None:
        """Keep the rows up to the step that the run resumes after. Call on rank 0 only."""
        self._columns = ["step"]
        last = -1 if after_step is None else after_step
        self._rewrite({step: row for step, row in metric_rows(self.folder) if step <= last})

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._columns:
            step = max(self._unsettled, default=0) if step is None else int(step)
            row = self._unsettled.setdefault(step, {})
            row |= {name: _cell(value) for name, value in metrics.items()} | {"step": str(step)}
            self._changed = True

    def save(self) -> None:
        if not self._changed:
            return
        try:
            self._write()
        except (OSError, csv.Error) as error:
            if not self._failing:
                path = self.folder / METRICS
                log.warning("Cannot write %s. Training goes on, and tries again: %s", path, error)
            self._failing = True
        else:
            self._changed = self._failing = False

    def finalize(self, status: str) -> None:
        self.save()

    def _write(self) -> None:
        path, rows = self.folder / METRICS, self._unsettled
        known = all(row.keys() <= set(self._columns) for row in rows.values())
        intact = path.is_file() and path.stat().st_size >= self._settled_bytes
        if not (known and intact and min(rows) > self._settled_step):
            saved = dict(metric_rows(self.folder))
            return self._rewrite(saved | {n: saved.get(n, {}) | row for n, row in rows.items()})
        text = _lines((rows[step] for step in sorted(rows)), self._columns)
        with path.open("rb+") as file:
            file.seek(self._settled_bytes)
            file.write("".join(text).encode())
            file.truncate()
        self._settle(rows)

    def _rewrite(self, rows: dict[int, Cells]) -> None:
        names = {name for row in rows.values() for name in row} - {"step"}
        columns = ["step", *sorted(names)]
        header = dict(zip(columns, columns, strict=True))
        write_whole(self.folder / METRICS, _lines([header, *map(rows.get, sorted(rows))], columns))
        self._columns, self._settled_step = columns, -1
        self._settle(rows)

    def _settle(self, written: dict[int, Cells]) -> None:
        steps = sorted(written)
        self._unsettled = {step: written[step] for step in steps[-1:]}
        self._settled_step = max([self._settled_step, *steps[:-1]])
        last_row = "".join(_lines(self._unsettled.values(), self._columns)).encode()
        self._settled_bytes = (self.folder / METRICS).stat().st_size - len(last_row)


def _cell(value: float) -> str:
    return repr(float(value)).removesuffix(".0")


def _lines(rows: Iterable[Any], columns: list[str]) -> Iterator[str]:
    for row in rows:
        line = io.StringIO()
        csv.DictWriter(line, columns, lineterminator="\n").writerow(row)
        yield line.getvalue()
