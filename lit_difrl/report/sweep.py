"""The tables of several runs: rounded for a page or a terminal, and exact as CSV."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from lit_difrl.display.numbers import difference, is_share, metric, number
from lit_difrl.display.text import printable
from lit_difrl.report.groups import Group
from lit_difrl.report.pairs import Pair, pairs
from lit_difrl.report.sections import cost_metric

CSV_START = '"name","runs","seeds","step",'
_USUAL = ("eval/accuracy", "test/accuracy", "eval/loss", "eval/tokens_per_forward")


@dataclass(frozen=True)
class TextTable:
    title: str
    rows: list[list[str]]
    """The first holds the headings."""

    def markdown(self) -> str:
        def plain(cell: str) -> str:
            return re.sub(r"[\\|<\[*`&$]", r"\\\g<0>", " ".join(printable(cell).split()))

        rows = [list(map(plain, row)) for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = (f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
        return "\n".join([plain(self.title), "", *lines, ""])


@dataclass(frozen=True)
class Sweep:
    groups: list[Group]
    chosen: Sequence[str] = ()
    """The metrics that the user asked for."""

    @cached_property
    def metrics(self) -> list[str]:
        hours, _ = cost_metric([run for group in self.groups for run in group.runs])
        usual = [name for name in (*_USUAL, hours) if any(g.values(name) for g in self.groups)]
        return list(self.chosen) or usual

    @cached_property
    def pairs(self) -> list[Pair]:
        return pairs(self.groups)

    def results(self) -> TextTable:
        rows = [
            [g.name, _seeds(g) or "–", _step(g), *(_figure(n, g.values(n)) for n in self.metrics)]
            for g in self.groups
        ]
        pooled = any(len(group.runs) > 1 for group in self.groups)
        title = "Mean ± standard deviation over seeds, at the last evaluation that they share"
        title = title if pooled else "At the last evaluation"
        return TextTable(title, [["Runs", "Seeds", "Step", *self.metrics], *rows])

    def differences(self) -> TextTable:
        first, rows = self.groups[0], [["Runs", "Set", "Decoding", "Step", "Prompts", "Difference"]]
        for pair in self.pairs:
            group, found = pair.group, pair.result
            stepped = pair.split == "eval" and group.runs[0].trained
            step = _against(number(group.step), number(first.step) * first.runs[0].trained)
            row = [group.name, f"{pair.split}/{pair.set}", _against(pair.decoding, pair.against)]
            row.append(step if stepped else "–")
            if isinstance(found, str):
                rows.append([*row, "–", f"not paired: {found}"])
            else:
                rows.append([*row, number(found.prompts), difference(*found[:3])])
        title = f"Accuracy less that of {first.name}, in points, with a paired 95% interval"
        return TextTable(title, rows)

    def settings(self) -> TextTable:
        groups = [group for group in self.groups if group.settings]
        names = groups[0].settings if groups else {}
        rows = [[name, *(printable(_text(g.settings[name])) for g in groups)] for name in names]
        return TextTable("Settings that differ", [["Setting", *(g.name for g in groups)], *rows])

    def csv(self) -> str:
        """A row for each group. Unless metrics were chosen, it has every score and cost."""
        logged = {name for group in self.groups for run in group.runs for name in run.metrics}
        names = self.chosen or sorted(n for n in logged if re.match("(eval|test|cost)/", n))
        rows: dict[Group, dict[str, Any]] = {}
        for group in self.groups:
            ends = [run.last_step for run in group.runs]
            row = rows[group] = {"name": group.name, "runs": len(ends), "seeds": _seeds(group)}
            row |= {"step": group.step, "shortest": min(ends), "longest": max(ends)}
            row |= group.settings
            for name in names:
                values = group.values(name)
                row[f"{name}/mean"] = fmean(values) if values else None
                row[f"{name}/std"] = stdev(values) if len(values) > 1 else None
        for pair in self.pairs:
            found = {"note": pair.result} if isinstance(pair.result, str) else pair.result._asdict()
            prefix = f"{pair.split}/{pair.set}/{pair.decoding}/difference"
            rows[pair.group] |= {f"{prefix}/{name}": value for name, value in found.items()}
        columns = list(dict.fromkeys(name for row in rows.values() for name in row))
        table = [[row.get(name) for name in columns] for row in rows.values()]
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(map(_spreadsheet_cell, columns))
        writer.writerows(map(_spreadsheet_cell, row) for row in table)
        return text.getvalue()


def _seeds(group: Group) -> str:
    return ", ".join(str(seed) for seed in group.seeds if seed is not None)


def _against(ours: str, theirs: str) -> str:
    return ours if theirs in ("", ours) else f"{ours} against {theirs}"


def _step(group: Group) -> str:
    """With where the runs end, if any went further."""
    ends = sorted({run.last_step for run in group.runs})
    further = f" of {'–'.join(map(number, sorted({ends[0], ends[-1]})))}" * (ends != [group.step])
    return number(group.step) + further if group.runs[0].trained else "–"


def _figure(name: str, values: list[float]) -> str:
    if len(values) < 2:
        return metric(name, values[0]) if values else "–"
    spread = f"{100 * stdev(values):.1f}" if is_share(name) else number(stdev(values))
    return f"{metric(name, fmean(values))} ± {spread}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _spreadsheet_cell(value: Any) -> Any:
    """A number stays one. Text that would be run as a formula gets an apostrophe."""
    if value is None or isinstance(value, int | float):
        return value
    text = printable(_text(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
