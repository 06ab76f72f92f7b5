"""The `code` grader."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Annotated, Any

from lit_difrl.bounds import Bounds, Limit
from lit_difrl.errors import require_types
from lit_difrl.rewards.answers import final_text, unanswered
from lit_difrl.rewards.assertions import plan_tests
from lit_difrl.rewards.code_tests import CodeTests
from lit_difrl.rewards.outputs import same_output, same_value
from lit_difrl.rewards.python_names import is_python
from lit_difrl.rewards.python_source import extract_program
from lit_difrl.rewards.sandbox.client import Sandbox
from lit_difrl.rewards.sandbox.limits import RunLimits
from lit_difrl.types import Grade, Response, Row

DEFAULT_SECONDS = 5.0
_MAX_PYTEST_CASES = 1000
_INTEGER_KEY = re.compile(r'\{"-?\d+":')


class _Verdict(Enum):
    """How a test ended. The value is the reason that a grade gives."""

    PASSED = None
    FAILED = "failed a test"
    RAISED = "raised an error in a test"
    TIMED_OUT = "timed out"
    ENDED = "crashed, exited or passed a limit"
    NOT_LOADED = "did not load, or lacks the function under test"


_Verdicts = Iterator[tuple[_Verdict, int]]
"""Each test's verdict, with the number of tests."""


@dataclass(frozen=True)
class CodeGrader:
    """Runs the response's program against the row's tests. Right if it passes them all."""

    partial_credit: bool = True
    """Reward the share of tests passed. Otherwise 1 or 0, which stops at the first failure."""
    time_limit: Annotated[float, Bounds(0, 600, above=True)] | None = None
    """CPU seconds for each test. By default the row's own limit, or else 5."""
    memory_mb: Annotated[int, Bounds(128, 10**12)] = 2048
    """The program's memory, over all its processes."""
    output_mb: Annotated[int, Bounds(1, 10**12)] = 32
    """The size of its output, and of the files that it writes."""
    max_timeouts: Limit | None = 2
    """After this many tests have timed out, the rest fail without being run."""

    def __post_init__(self) -> None:
        require_types("code", CodeGrader, vars(self))
        sys.set_int_max_str_digits(0)  # Tests do expect integers of thousands of digits.

    def __call__(self, response: Response, row: Row) -> Grade | None:
        tests: CodeTests | None = row.tests
        if tests is None:
            return None
        job, wanted = _job(tests)
        if tests.kind == "asserts" and not any(is_test for _, is_test in job["steps"]):
            return None
        program = extract_program(final_text(response, row), wanted, tests.starter)
        if program is None:
            return unanswered(response, row, "no valid Python")
        grade = self._grade(job | {"program": program}, tests)
        if job.get("integer_keys") and not grade.correct:
            # JSON has only text as keys, so the task may have meant either.
            other = self._grade(job | {"program": program, "integer_keys": False}, tests)
            return max(grade, other, key=lambda each: each.reward or 0.0)
        return grade

    def _grade(self, job: dict[str, Any], tests: CodeTests) -> Grade:
        seconds = self.time_limit or tests.time_limit or DEFAULT_SECONDS
        limits = RunLimits(seconds, self.memory_mb, self.output_mb)
        run = _run_stdio if tests.kind == "stdio" else _run_reported
        passed, timeouts, total, reason = 0, 0, 1, None
        for verdict, total in run(job, tests, limits):  # noqa: B007
            passed += verdict is _Verdict.PASSED
            timeouts += verdict is _Verdict.TIMED_OUT
            reason = reason or verdict.value
            if timeouts == self.max_timeouts or (reason and not self.partial_credit):
                break
        correct = passed == total
        reward = passed / total if self.partial_credit else float(correct)
        return Grade(reward, correct, job["program"], reason=reason)


_SANDBOX = Sandbox()


def _job(tests: CodeTests) -> tuple[dict[str, Any], set[str]]:
    """What the sandbox needs besides the program, and the names under test."""
    job: dict[str, Any] = {"kind": tests.kind}
    if tests.kind == "stdio":
        return job, set()
    job |= {"cases": tests.cases, "function": tests.function}
    if tests.kind == "calls":
        job["integer_keys"] = any(map(_INTEGER_KEY.search, tests.cases))
        return job, {tests.function or "", "Solution"}
    starter = tests.starter if is_python(tests.starter) else tests.starter + "\n    pass"
    plan = plan_tests(tuple(tests.cases), tests.setup, starter, tests.function)
    return job | plan._asdict() | {"starter": starter, "wanted": None}, plan.wanted


def _run_stdio(job: dict[str, Any], tests: CodeTests, limits: RunLimits) -> _Verdicts:
    """Every test gets a new process."""
    for stdin, expected in zip(tests.cases, tests.expected, strict=True):
        stdin = stdin.replace("\r\n", "\n")
        stdin += "\n" if stdin and not stdin.endswith("\n") else ""
        execution = _SANDBOX.run(job, limits, stdin)
        if execution.timed_out or execution.seconds > limits.seconds:
            verdict = _Verdict.TIMED_OUT
        elif not execution.clean_exit:
            verdict = _Verdict.ENDED
        else:
            right = same_output(execution.stdout.decode(errors="replace"), expected)
            verdict = _Verdict.PASSED if right else _Verdict.FAILED
        yield verdict, len(tests.cases)


def _run_reported(job: dict[str, Any], tests: CodeTests, limits: RunLimits) -> _Verdicts:
    """The tests share a process. One that ends it fails, and the rest start anew."""
    most = _MAX_PYTEST_CASES if tests.kind == "pytest" else len(job.get("steps", tests.cases))
    limits = replace(limits, steps=most + 2)
    # Function calls are reported from the program's own process, so its count is not believed.
    done, total = 0, len(tests.expected)
    while not total or done < total:
        execution = _SANDBOX.run(job | {"first": done}, limits)
        if not execution.reports or not (total := total or int(execution.reports[0])):
            yield _Verdict.TIMED_OUT if execution.timed_out else _Verdict.NOT_LOADED, total or 1
            return
        for report in execution.reports[1:][: total - done]:
            yield _judge(report, tests.expected[done : done + 1], limits), total
            done += 1
        if done < total:
            yield _Verdict.TIMED_OUT if execution.timed_out else _Verdict.ENDED, total
            done += 1


def _judge(report: str, expected: tuple[str, ...], limits: RunLimits) -> _Verdict:
    try:
        seconds, outcome, value = json.loads(report)
        if seconds > limits.seconds:
            return _Verdict.TIMED_OUT
    except (ValueError, TypeError, RecursionError):
        return _Verdict.FAILED
    if outcome != "returned":
        return _Verdict.FAILED if outcome == "failed" else _Verdict.RAISED
    right = not expected or any(same_value(value, each) for each in json.loads(expected[0]))
    return _Verdict.PASSED if right else _Verdict.FAILED
