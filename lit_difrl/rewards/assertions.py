"""What assert and pytest tests take from a program, and which of their cases check anything."""

from __future__ import annotations

import ast
import builtins
import functools
import re
import symtable
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from lit_difrl.rewards.python_names import (
    FUNCTIONS,
    IMPORTS,
    bound_names,
    outside_definitions,
    parse_python,
    used_names,
)

_BUILTINS = frozenset(dir(builtins))
_ALIASES = {"np": "numpy", "pytest": "pytest"}


class CasePlan(NamedTuple):
    steps: list[tuple[str, bool]]
    """Each piece of source, in order, and whether it counts as a test."""
    preamble: str
    """The imports and helpers that the tests use but do not define."""
    names: list[str]
    """All that the tests may take from the program."""
    wanted: set[str]
    """Those that are under test."""
    imports: str
    """The tests' imports, which the program may rely on too."""
    classes: list[str]
    """The classes that the tests define."""


@functools.lru_cache(maxsize=16)  # A group's responses come together.
def plan_tests(
    cases: tuple[str, ...], setup: str = "", starter: str = "", function: str | None = None
) -> CasePlan:
    with warnings.catch_warnings(action="ignore"):
        trees = [ast.parse(source) for source in (setup, *cases)]
        read, bound = _global_names([setup, *cases])
    text = "\n".join([setup, *cases])
    free = read - bound - {function}
    # MBPP's tests use `math` unimported. They get the real one, whatever the program calls so.
    modules = free & (sys.stdlib_module_names | _ALIASES.keys())
    modules = {name for name in modules if re.search(rf"\b{name}\.", text)}
    preamble = [f"import {_ALIASES.get(name, name)} as {name}" for name in sorted(modules)]
    helpers = ast.Module(_helpers(starter, function, free - _BUILTINS), [])
    trusted = modules | bound_names(helpers) | _BUILTINS
    wanted = {function} if function else set()
    wanted |= free - trusted | _imported_names(trees, text)
    wanted = wanted or _builtin_under_test(trees[1:])
    statements = [node for tree in trees for node in tree.body]
    return CasePlan(
        [(setup, False), *_steps(cases, trees, read, bound)],
        "\n".join([*preamble, ast.unparse(helpers)]),
        sorted((read | used_names(helpers)) - trusted | wanted),
        wanted,
        "\n".join(ast.unparse(node) for node in statements if _is_library_import(node)),
        [node.name for node in statements if isinstance(node, ast.ClassDef)],
    )


def _global_names(sources: list[str]) -> tuple[set[str], set[str]]:
    """The global names that the sources read, and those that they bind."""
    tables = [symtable.symtable(source, "<tests>", "exec") for source in sources]
    bound = {s.get_name() for table in tables for s in table.get_symbols() if s.is_local()}
    read: set[str] = set()
    for table in tables:  # It grows by each table's children.
        read |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
        tables += table.get_children()
    return {name for name in read if not name.startswith("__")}, bound


def _imported_names(trees: list[ast.Module], text: str) -> set[str]:
    """Those in `from solution import name` and in `solution.name`."""
    nodes = (node for tree in trees for node in ast.walk(tree)) if "solution" in text else ()
    names = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            names |= {alias.name for alias in node.names} - {"*"}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "solution":
            names.add(node.attr)
    return names


def _is_library_import(node: ast.stmt) -> bool:
    return isinstance(node, IMPORTS) and "solution" not in ast.unparse(node).split()


def _helpers(starter: str, function: str | None, free: set[str]) -> list[ast.stmt]:
    """What the prompt gives whole, if the tests use any of it: a program may redefine it."""
    tree = parse_python(starter) if free else None
    # The response continues the last statement, and builds the prompt's classes itself.
    given = [
        node
        for node in (tree.body[:-1] if tree else [])
        if not isinstance(node, ast.ClassDef) and not _is_unwritten(node, function)
    ]
    return given if any(bound_names(node) & free for node in given) else []


def _is_unwritten(node: ast.stmt, function: str | None) -> bool:
    return isinstance(node, FUNCTIONS) and (
        node.name == function
        or all(
            isinstance(line, ast.Pass | ast.Raise)
            or (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
            for line in node.body
        )
    )


def _builtin_under_test(trees: list[ast.Module]) -> set[str]:
    """A task may ask for a `sum` of one's own. It is the first call that holds no other."""
    nodes = (node for tree in trees for node in ast.walk(tree))
    calls = [n for n in nodes if isinstance(n, ast.Call) and getattr(n.func, "id", "") in _BUILTINS]
    if not calls:
        return set()
    call = calls[0]
    while inner := [node for node in ast.walk(call) if node is not call and node in calls]:
        call = inner[0]
    return {ast.unparse(call.func)}


def _steps(
    cases: tuple[str, ...], trees: list[ast.Module], read: set[str], bound: set[str]
) -> Iterator[tuple[str, bool]]:
    checkers = {name for name in bound if name.startswith(("assert", "raises"))}

    def checks(nodes: Iterator[ast.AST]) -> bool:
        return any(_is_check(node, checkers) for node in nodes)

    statements = (node for tree in trees for node in tree.body)
    members = (n for s in statements for n in (s.body if isinstance(s, ast.ClassDef) else [s]))
    functions = [node for node in members if isinstance(node, FUNCTIONS)]
    while found := {f.name for f in functions if f.name not in checkers and checks(ast.walk(f))}:
        checkers |= found
    for source, tree in zip(cases, trees[1:], strict=True):
        is_test = checks(outside_definitions(tree))
        match tree.body:
            case [ast.Expr(ast.Compare())] if not is_test:  # a bare comparison
                yield f"assert {ast.unparse(tree)}", True
            case _:
                yield source, is_test
    # Nothing else would run a test that is written as a function.
    uncalled = {name for name in checkers & bound - read if name.startswith("test")}
    for node in functions:
        if isinstance(node, ast.FunctionDef) and node.name in uncalled and not node.args.args:
            yield f"{node.name}()", True


def _is_check(node: ast.AST, checkers: set[str]) -> bool:
    """An assertion, or a call of one of the tests' own functions that makes one."""
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.Assert | ast.Raise)
    if isinstance(node.func, ast.Attribute):  # Such as np.testing.assert_allclose(...).
        return node.func.attr in checkers or node.func.attr.startswith(("assert", "raises"))
    return getattr(node.func, "id", "") in checkers
