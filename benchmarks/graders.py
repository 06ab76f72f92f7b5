"""Check `lit-difrl score` on public data sets' own solutions, and time it.

    python -m benchmarks.graders --math MATH.jsonl --gsm8k GSM8K.jsonl \
        --humaneval HumanEval.jsonl.gz --aqua AQUA.json

Every time is that of a whole command, start-up included. Each solution is also paired with the
next row, and every such pair that passes is printed, to be checked by eye. The exit code is 1 if
a row's own solution fails.
"""

from __future__ import annotations

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lit_difrl.data.files import read_file

Records = list[dict[str, Any]]


class Check(NamedTuple):
    name: str
    rows: Records
    responses: list[str]
    expect: Literal["all", "few", "most"] = "all"


def checks(options: argparse.Namespace) -> Iterator[Check]:
    for name, path, column in [
        ("MATH", options.math, "solution"),
        ("GSM8K", options.gsm8k, "answer"),
    ]:
        if rows := read(path):
            solutions = [row[column] for row in rows]
            yield Check(f"{name}, own solutions", rows, solutions)
            yield Check(f"{name}, the next row's", rows, rotated(solutions), "few")
    if rows := read(options.math):
        # The slow case: nearly every pair differs, so has to go through SymPy, and none repeats.
        pairs = [(row, other) for step in range(1, 1001) for row, other in shifted(rows, step)]
        solutions = [other["solution"] for _, other in pairs[:1000]]
        yield Check("MATH, 1,000 wrong pairs", [row for row, _ in pairs[:1000]], solutions, "few")
        rows = list(itertools.islice(itertools.cycle(rows), 1000))
        yield Check("MATH, 1,000 right pairs", rows, [row["solution"] for row in rows])
    if rows := read(options.humaneval):
        bodies = [row["canonical_solution"] for row in rows]
        fenced = [
            f"Here it is:\n\n```python\n{row['prompt']}{body}```\n\nThat covers every case."
            for row, body in zip(rows, bodies, strict=True)
        ]
        yield Check("HumanEval, bare bodies", rows, bodies)
        yield Check("HumanEval, fenced among prose", rows, fenced)
        yield Check("HumanEval, the next row's body", rows, rotated(bodies), "few")
        yield Check("HumanEval, the next row's function", rows, rotated(fenced), "few")
    if rows := read(options.aqua):
        yield Check("AQuA, gold letters", rows, [f"Answer: {row['correct']}" for row in rows])
        # Some rationales name no letter.
        yield Check("AQuA, own rationales", rows, [row["rationale"] for row in rows], "most")


def read(path: Path | None) -> Records:
    return [record.fields for record in read_file(path)] if path else []


def rotated(items: list[Any], step: int = 1) -> list[Any]:
    return items[step:] + items[:step]


def shifted(rows: Records, step: int) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    return zip(rows, rotated(rows, step), strict=True)


def run(check: Check, folder: Path) -> bool:
    file, out = folder / "rows.jsonl", folder / "graded.jsonl"
    pairs = zip(check.rows, check.responses, strict=True)
    file.write_text("".join(json.dumps(row | {"response": text}) + "\n" for row, text in pairs))
    command = [sys.executable, "-m", "lit_difrl", "score", str(file), "--out", str(out)]
    began = time.perf_counter()
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    seconds = time.perf_counter() - began
    print(
        f"{check.name:36} {result['correct']:4}/{result['rows']:<5}"
        f" {result['failures']} failures {seconds:5.1f} s",
        flush=True,
    )
    for row in read(out) if check.expect == "few" else []:
        if row["is_correct"]:
            gold = str(row.get("answer", row.get("task_id"))).splitlines()[-1]
            print(f"    {row['extracted']!r:.60} passed for {gold!r}")
    return check.expect != "all" or result["correct"] == len(check.rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("math", "gsm8k", "humaneval", "aqua"):
        parser.add_argument(f"--{name}", type=Path, metavar="FILE")
    with tempfile.TemporaryDirectory() as folder:
        results = [run(check, Path(folder)) for check in checks(parser.parse_args())]
    if not results:
        parser.error("name at least one file")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
