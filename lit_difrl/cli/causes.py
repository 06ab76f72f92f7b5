"""Why jsonargparse refused a value, in plain words."""

from __future__ import annotations

import re

_SCAFFOLDING = re.compile(
    r"Parser key |Does not validate against|Subtypes: |Errors:|Given value|Expected a path but|"
    r"Expected a <class 'NoneType'>|Subclass types expect|a class path \(str\)|a dict with"
)
_TYPES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}


def plain_causes(message: str) -> str:
    lines = (line.strip().lstrip("- ") for line in message.splitlines())
    causes = [_plain(line) for line in lines if line and not _SCAFFOLDING.match(line)]
    if len(causes) > 1:  # the other branches of a union complain too
        causes = [cause for cause in causes if "Not a valid subclass" not in cause]
    return "; ".join(dict.fromkeys(causes))


def _plain(cause: str) -> str:
    cause = re.sub(r"a <class '(\w+)'>", lambda found: _TYPES.get(found[1], f"a {found[1]}"), cause)
    cause = re.sub(r"a typing\.Literal\[(.*?)\]", r"one of \1", cause)
    cause = cause.replace("Expected a dot import path string", "No known class has the name")
    return cause.replace(". Got value:", ", not").replace(
        "the following arguments are required:", "it needs"
    )[:300]
