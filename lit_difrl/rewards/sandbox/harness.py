"""Runs a program and its tests inside the sandbox.

A test counts only if it is reported, so a program that ends early passes nothing. The reports are
the number of tests once the program has loaded, then `[CPU seconds, result]` for each test from
`first` on. The result is `[]` for a failure, and otherwise holds what the test returned.
"""

from __future__ import annotations

import ast
import functools
import json
import os
import sys
import time
import types
from collections.abc import Callable
from typing import Any

COMMON_MODULES = (
    "bisect",
    "collections",
    "functools",
    "heapq",
    "itertools",
    "math",
    "re",
    "string",
)
# Function-call problems come from sites where these need no import.
_JUDGE_PRELUDE = "".join(
    [
        *(f"from {name} import *\n" for name in (*COMMON_MODULES, "typing", "builtins")),
        f"import sys, {', '.join(COMMON_MODULES)}\n",
    ]
)


class _Reporter:
    def __init__(self, descriptor: int, secret: str) -> None:
        self._descriptor, self._secret, self._pid = descriptor, secret, os.getpid()
        self._since = time.process_time()

    def send(self, message: object) -> None:
        if os.getpid() != self._pid:  # The program has forked, and this is the copy.
            os._exit(0)
        line = json.dumps(message, default=lambda array: array.tolist())
        os.write(self._descriptor, f"\n{self._secret}{line}\n".encode())
        self._since = time.process_time()

    def result(self, *returned: object) -> None:
        self.send([time.process_time() - self._since, returned])


def run(job: dict[str, Any], reports: int) -> None:
    if job["kind"] == "stdio":
        os.close(reports)
        _load("__main__", job["program"])
        return
    reporter = _Reporter(reports, job.pop("secret"))
    prelude = _JUDGE_PRELUDE if job["kind"] == "calls" else job["starter"]
    solution = _load("solution", job["program"], prelude)
    exec(job["setup"], solution)
    {"asserts": _run_asserts, "calls": _run_calls, "pytest": _run_pytest}[job["kind"]](
        job, solution, reporter
    )
    os._exit(0)


def _load(name: str, program: str, prelude: str = "") -> dict[str, Any]:
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = os.path.abspath("solution.py")
    with open(module.__file__, "w") as file:
        file.write(program)
    for source in (prelude, program):
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    return vars(module)


def _attempt(test: Callable[[], object], reporter: _Reporter) -> None:
    try:
        reporter.result(test())
    except BaseException:
        reporter.result()


def _run_asserts(job: dict[str, Any], solution: dict[str, Any], reporter: _Reporter) -> None:
    """The cases share one namespace. One that checks nothing prepares for those after it."""
    solution[_honest.__name__] = _honest
    trees = [ast.parse(case) for case in job["cases"]]
    checks = [any(map(_is_check, ast.walk(tree))) for tree in trees]
    checks = checks if any(checks) else [True] * len(trees)
    reporter.send(sum(checks))
    number = 0
    for tree, is_check in zip(trees, checks, strict=True):
        code = compile(_guard_equality(tree), "<tests>", "exec", dont_inherit=True)
        if not is_check:
            exec(code, solution)
        elif number >= job["first"]:
            _attempt(functools.partial(exec, code, solution), reporter)
        number += is_check


def _is_check(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):  # Such as check(f), or np.testing.assert_allclose(...).
        name = getattr(node.func, "id", "") or getattr(node.func, "attr", "")
        return name.startswith(("assert", "check", "test", "raises"))
    return isinstance(node, ast.Assert | ast.Raise)


def _guard_equality(tree: ast.Module) -> ast.Module:
    def guarded(value: ast.expr) -> ast.expr:
        return ast.Call(ast.Name(_honest.__name__, ast.Load()), [value], [])

    for node in ast.walk(tree):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq):
            node.left = guarded(node.left)
            if isinstance(node.comparators[0], ast.Call):  # But `x == mock.ANY` is a fair test.
                node.comparators[0] = guarded(node.comparators[0])
    return ast.fix_missing_locations(tree)


def _honest(value: Any) -> Any:
    """Fail the test if the value claims to equal anything at all, the oldest way to cheat."""
    if not isinstance(value, int | float | str | None) or type(value).__module__ != "builtins":
        try:
            cheats = (value == object()) is True
        except Exception:  # An honest `__eq__` may assume its own type.
            cheats = False
        if cheats:
            raise AssertionError
    return value


def _run_calls(job: dict[str, Any], solution: dict[str, Any], reporter: _Reporter) -> None:
    def call(arguments: str) -> object:
        name, owner = job["function"], solution.get("Solution")
        function = getattr(owner(), name) if owner and hasattr(owner, name) else solution[name]
        return function(*json.loads(arguments))

    reporter.send(len(job["cases"]))
    for arguments in job["cases"][job["first"] :]:
        _attempt(functools.partial(call, arguments), reporter)


def _run_pytest(job: dict[str, Any], solution: dict[str, Any], reporter: _Reporter) -> None:
    import pytest

    (source,) = job["cases"]
    tree = ast.parse(source)
    own = {getattr(node, "name", None) for node in ast.walk(tree)}
    # Some test files import the solution, and others expect to find it in scope.
    futures = [node for node in tree.body if getattr(node, "module", None) == "__future__"]
    imports = ast.parse(f"from solution import *\nfrom {__name__} import {_honest.__name__}").body
    tree.body = futures + imports + [node for node in tree.body if node not in futures]
    with open("test_solution.py", "w") as file:
        file.write(ast.unparse(_guard_equality(tree)))

    class Plugin:
        passed = False

        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            # The solution's own tests came in with its other names.
            items[:] = [each for each in items if each.nodeid.split("::")[1].split("[")[0] in own]
            reporter.send(len(items))
            del items[: job["first"]]

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.when == "teardown":
                reporter.result(*[None] * (self.passed and report.passed))
            self.passed = report.when == "call" and report.passed

    options = "-c /dev/null --rootdir=. --confcutdir=. --noconftest --assert=plain --capture=sys"
    options += " -q --tb=no -p no:cacheprovider -p no:faulthandler test_solution.py"
    pytest.main(options.split(), plugins=[Plugin()])
