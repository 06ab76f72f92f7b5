"""Finding the program in a response. Nothing here runs it."""

from __future__ import annotations

import ast
import re
import textwrap
import warnings

_FENCE = re.compile(r"```+[ \t]*([\w+#-]*)[^\n`]*$|```+")
_PYTHON_TAGS = ("python", "python3", "py")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def parse_python(source: str) -> ast.Module | None:
    """The syntax tree, or None if Python would refuse the source."""
    try:
        with warnings.catch_warnings(action="ignore"):
            # The parser alone lets `return` stand outside a function.
            compile(source, "<source>", "exec", dont_inherit=True)
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def extract_program(text: str, wanted: set[str], starter: str = "") -> str | None:
    """The program that a response proposes, or None if it holds no valid Python.

    `wanted` holds the names that the tests use. The last block that defines one is the program,
    and other blocks add their imports and definitions, but not their usage examples. If no block
    does, the last one that can continue `starter`, or stand alone, is the program.
    """
    blocks = _code_blocks(text)
    modules = [(code, tree) for code in map(_dedented, blocks) if (tree := parse_python(code))]
    for code, tree in reversed(modules):
        if _defined_names(tree) & wanted:
            others = [other for _, other in modules if other is not tree]
            return _with_helpers(code, tree, others)
    if starter:
        for block in reversed(blocks):
            # A body may have lost the indent of its first line, or of all lines.
            for body in (block, "    " + block.lstrip(), textwrap.indent(block, "    ")):
                program = f"{starter.rstrip()}\n{body}"
                if body.lstrip("\n").startswith((" ", "\t")) and parse_python(program):
                    return program
    return modules[-1][0] if modules else None


def _code_blocks(text: str) -> list[str]:
    """The Python blocks, else the untagged ones, else the text. The last may be unclosed."""
    blocks: list[tuple[str | None, list[str]]] = [(None, [])]
    for line in text.replace("\r\n", "\n").split("\n"):
        tag, lines = blocks[-1]
        if tag is None and (fence := _FENCE.search(line)) and line.count("```") == 1:
            blocks.append(((fence[1] or "").lower(), []))
        elif tag is not None and (line.lstrip().startswith("```") or line.rstrip().endswith("```")):
            lines.append(line.partition("```")[0])
            blocks.append((None, []))
        else:
            lines.append(line)
    sources = [(tag, "\n".join(lines)) for tag, lines in blocks if any(map(str.strip, lines))]
    if tagged := [code for tag, code in sources if tag in _PYTHON_TAGS]:
        return tagged
    untagged = [code for tag, code in sources if tag == ""]
    if text.count("```") > 1:
        return untagged
    # A lone fence may close code that began with the response.
    return untagged + [code for tag, code in sources[:1] if tag is None]


def _dedented(code: str) -> str:
    return textwrap.dedent(code) if code.lstrip("\n")[:1].isspace() else code


def _defined_names(tree: ast.Module) -> set[str]:
    names = set()
    for node in tree.body:
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda):
            names |= {target.id for target in node.targets if isinstance(target, ast.Name)}
    return names


def _with_helpers(code: str, tree: ast.Module, others: list[ast.Module]) -> str:
    """Put before `code` what it uses of the other blocks' imports, definitions and constants."""
    missing = _used_names(tree) - {name for node in tree.body for name in _bound_names(node)}
    candidates = [node for other in others for node in other.body]
    needed: set[ast.stmt] = set()
    while missing:
        name = missing.pop()
        node = next((each for each in reversed(candidates) if name in _bound_names(each)), None)
        if node is not None and node not in needed:
            needed.add(node)
            missing |= _used_names(node) - _defined_names(tree)
    program = "\n".join([*(ast.unparse(node) for node in candidates if node in needed), code])
    return program if parse_python(program) else code


def _used_names(tree: ast.AST) -> set[str]:
    """Names that are read but never assigned, so must come from elsewhere."""
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    local |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return {node.id for node in names} - local


def _bound_names(node: ast.stmt) -> set[str]:
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Assign):
        return {target.id for target in node.targets if isinstance(target, ast.Name)}
    return set()
