"""The `code` grader."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from lit_difrl.errors import require
from lit_difrl.rewards.answers import final_text
from lit_difrl.rewards.code_tests import CodeTests
from lit_difrl.rewards.outputs import same_output, same_value
from lit_difrl.rewards.python_source import extract_program, parse_python
from lit_difrl.rewards.sandbox.client import Sandbox
from lit_difrl.rewards.sandbox.limits import Limits
from lit_difrl.types import Grade, Response, Row

DEFAULT_SECONDS = 5.0
_MAX_PYTEST_CASES = 1000


class _Verdict(Enum):
    PASSED = auto()
    FAILED = auto()
    TIMED_OUT = auto()


@dataclass(frozen=True)
class CodeGrader:
    """Runs the response's program against the row's tests. Right if it passes them all."""

    partial_credit: bool = True
    """Reward the share of tests passed. Otherwise 1 or 0, which stops at the first failure."""
    time_limit: float | None = None
    """CPU seconds for each test. By default the row's own limit, or else 5."""
    memory_mb: int = 2048
    """The program's memory, over all its processes."""
    output_mb: int = 32
    """The size of its output, and of the files that it writes."""
    max_timeouts: int | None = 2
    """After this many tests have timed out, the rest fail without being run."""

    def __post_init__(self) -> None:
        require(
            "code",
            (self.time_limit is None or 0 < self.time_limit <= 600, "time_limit must be 0 to 600"),
            (_whole(self.memory_mb, 128), "memory_mb must be a whole number, 128 or more"),
            (_whole(self.output_mb, 1), "output_mb must be a whole number, 1 or more"),
            (
                self.max_timeouts is None or _whole(self.max_timeouts, 1),
                "max_timeouts must be 1 or more, or null",
            ),
        )
        sys.set_int_max_str_digits(0)  # Tests do expect integers of thousands of digits.

    def __call__(self, response: Response, row: Row) -> Grade | None:
        tests: CodeTests | None = row.tests
        if tests is None:
            return None
        program = extract_program(final_text(response, row), _wanted_names(tests), tests.starter)
        if program is None:
            return Grade(0.0, False)
        seconds = self.time_limit or tests.time_limit or DEFAULT_SECONDS
        limits = Limits(seconds, self.memory_mb, self.output_mb)
        run = _run_stdio if tests.kind == "stdio" else _run_in_harness
        passed, timeouts, total = 0, 0, 1
        for verdict, total in run(program, tests, limits):  # noqa: B007
            passed += verdict is _Verdict.PASSED
            timeouts += verdict is _Verdict.TIMED_OUT
            if timeouts == self.max_timeouts:
                break
            if verdict is not _Verdict.PASSED and not self.partial_credit:
                break
        correct = passed == total
        return Grade(passed / total if self.partial_credit else float(correct), correct, program)


_SANDBOX = Sandbox()


def _run_stdio(program: str, tests: CodeTests, limits: Limits) -> Iterator[tuple[_Verdict, int]]:
    """Each test's verdict, with the number of tests. Every test gets a new process."""
    for stdin, expected in zip(tests.cases, tests.expected, strict=True):
        stdin = stdin.replace("\r\n", "\n")
        stdin += "\n" if stdin and not stdin.endswith("\n") else ""
        execution = _SANDBOX.run({"kind": "stdio", "program": program}, limits, stdin)
        right = execution.clean_exit and same_output(
            execution.stdout.decode(errors="replace"), expected
        )
        yield (
            _verdict(right, execution.timed_out or execution.seconds > limits.seconds),
            len(tests.cases),
        )


def _run_in_harness(
    program: str, tests: CodeTests, limits: Limits
) -> Iterator[tuple[_Verdict, int]]:
    """The same for tests that share a process. One that ends it fails, and the rest start anew."""
    job = replace(tests, expected=(), starter=_runnable(tests.starter)).to_dict()
    most = _MAX_PYTEST_CASES if tests.kind == "pytest" else len(tests.cases)
    limits = replace(limits, steps=most + 2)
    done, total = 0, None
    while total is None or done < total:
        execution = _SANDBOX.run(job | {"program": program, "first": done}, limits)
        if not execution.reports:  # The program did not load.
            return
        count, *results = execution.reports
        total = total or int(count)
        for result in results[: total - done]:
            yield _judge(result, tests.expected[done : done + 1], limits), total
            done += 1
        if done < total:
            yield _verdict(False, execution.timed_out), total
            done += 1


def _judge(report: str, expected: tuple[str, ...], limits: Limits) -> _Verdict:
    try:
        seconds, returned = json.loads(report)
    except (ValueError, RecursionError):
        return _Verdict.FAILED
    right = bool(returned)
    if right and expected:
        right = any(same_value(returned[0], each) for each in json.loads(expected[0]))
    return _verdict(right, seconds > limits.seconds)


def _verdict(right: bool, timed_out: bool) -> _Verdict:
    return _Verdict.TIMED_OUT if timed_out else _Verdict.PASSED if right else _Verdict.FAILED


def _wanted_names(tests: CodeTests) -> set[str]:
    """The names by which to tell the solution from the response's other code blocks."""
    if tests.kind == "stdio":
        return set()
    if tests.function:
        return {tests.function, "Solution"}
    return set(re.findall(r"(?<![\w.])(\w+)\s*\(", "\n".join(tests.cases)))


def _runnable(starter: str) -> str:
    return starter if parse_python(starter) else starter + "\n    pass"


def _whole(value: object, least: int) -> bool:
    return isinstance(value, int) and value >= least
