"""The program's process inside the sandbox. It never holds a test's expected result."""

from __future__ import annotations
import __future__

import ast
import functools
import json
import os
import re
import sys
import types
from typing import Any

from lit_difrl.rewards.python_names import DEFINITIONS, IMPORTS
from lit_difrl.rewards.sandbox.channel import Channel
from lit_difrl.rewards.sandbox.reports import Reporter

# LiveCodeBench's harness imports all names of these for a program, in this order.
_CONTEST_MODULES = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random"),
    *("statistics", "itertools", "functools", "operator", "io", "sys", "json"),
)
_CONTEST_RECURSION_LIMIT = 50_000
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")


@functools.cache
def contest_names() -> dict[str, Any]:
    """What a stdin or function-call program can use without an import."""
    names: dict[str, Any] = {}
    for module in (*_CONTEST_MODULES, "builtins", "typing"):
        exec(f"from {module} import *", names)
    return names | {module: sys.modules[module] for module in _CONTEST_MODULES}


def run(job: dict[str, Any], reports: int) -> None:
    """Run a stdin program, or report what a function returns for each list of arguments."""
    sys.setrecursionlimit(_CONTEST_RECURSION_LIMIT)
    if job["kind"] == "stdio":
        os.close(reports)
        _execute(job["program"], _module("__main__", contest_names(), job["program"]))
        return
    reporter = Reporter(reports, job.pop("secret"))
    solution = _load(job["program"], contest_names())
    name, owner = job["function"], getattr(solution, "Solution", None)

    def call(arguments: str) -> object:
        function = getattr(owner() if owner and hasattr(owner, name) else solution, name)
        hook = _with_integer_keys if job["integer_keys"] else None
        return function(*json.loads(arguments, object_hook=hook))

    reporter.send(len(job["cases"]))
    for arguments in job["cases"][job["first"] :]:
        reporter.attempt(functools.partial(call, arguments))
    os._exit(0)


class ProgramChannel(Channel):
    """Loads the program when the tests' process asks, and does what its tests ask."""

    def __init__(self, reader: int, writer: int) -> None:
        super().__init__(reader, writer)
        self._unpatched: dict[tuple[str, str], Any] = {}

    def perform(self, operation: str, operands: list[Any]) -> Any:
        if operation == "load":
            module = _load(operands[0], {}, *operands[1:])
            return module, list(vars(module))
        if operation == "patch":
            return self._patch(*operands)
        return super().perform(operation, operands)

    def _patch(self, patches: dict[tuple[str, str], Any]) -> None:
        """Put the tests' objects in place of those that they name, and undo earlier patches."""
        for module, name in patches:
            self._unpatched.setdefault((module, name), getattr(sys.modules[module], name))
        for (module, name), value in (self._unpatched | patches).items():
            setattr(sys.modules[module], name, value)


def _module(name: str, given: dict[str, Any], program: str) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(given, __file__=os.path.abspath("solution.py"))
    with open("solution.py", "w") as file:
        file.write(program)
    return module


def _execute(source: Any, module: types.ModuleType, flags: int = 0) -> int:
    """Returns the flags for the code that follows it."""
    code = compile(source, str(module.__file__), "exec", flags, dont_inherit=True)
    exec(code, vars(module))
    return code.co_flags & __future__.annotations.compiler_flag


def _load(program: str, given: dict[str, Any], *before: str) -> types.ModuleType:
    """Loose statements may raise: a function is not wrong because an example of its use is."""
    module, flags = _module("solution", given, program), 0
    for source in filter(None, before):
        _execute(source, module)
    for node in ast.parse(program).body:
        try:
            flags = _execute(ast.Module([node], []), module, flags)
        except Exception:
            if isinstance(node, (*DEFINITIONS, *IMPORTS, ast.Raise)):
                raise
    return module


def _with_integer_keys(mapping: dict[str, Any]) -> dict[Any, Any]:
    integers = all(map(_INTEGER.fullmatch, mapping))
    return {int(key): value for key, value in mapping.items()} if integers else mapping
