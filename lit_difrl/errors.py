"""The errors that lit-difrl raises on purpose, and the checks of settings that raise them."""

import os
from collections.abc import Iterable, Mapping
from functools import cache
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

_KINDS: dict[Any, tuple[str, Any]] = {
    NoneType: ("None", NoneType),
    int: ("a whole number", Real),
    float: ("a number", Real),
    str: ("a string", str | os.PathLike),
    dict: ("a dict", Mapping),
    list: ("a list", Iterable),
    tuple: ("a list", Iterable),
}
"""What an annotation asks for, and all that has always served as one."""


class UserError(ValueError):
    """A mistake in the user's settings or files. The CLI prints its message with no traceback."""


class Interrupted(Exception):
    """A stop signal arrived, and the rollout or evaluation under way was abandoned."""


def require(owner: str, *checks: tuple[bool, str]) -> None:
    """Raise one `UserError` with the message of every check that does not hold."""
    problems = [message for holds, message in checks if not holds]
    if problems:
        raise UserError(f"{owner}: " + "; ".join(problems))


def require_types(owner: str, cls: type, arguments: Mapping[str, Any]) -> None:
    """Refuse the arguments of `cls` that are not of their annotated kind."""
    hints = _hints(cls)
    wrong = [name for name in arguments if name in hints and not _is(arguments[name], hints[name])]
    require(
        owner,
        *((False, f"{x} must be {_describe(hints[x])}, not {arguments[x]!r:.60}") for x in wrong),
    )


@cache
def _hints(cls: Any) -> dict[str, Any]:
    return get_type_hints(cls.__init__)


def _is(value: Any, hint: Any) -> bool:
    kind, inner = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        return any(_is(value, option) for option in inner)
    if kind is bool:
        return not isinstance(value, str)  # "false" is true
    if kind not in _KINDS:
        return kind is Any or not isinstance(kind, type) or isinstance(value, kind)
    if not isinstance(value, _KINDS[kind][1]):
        return False
    if kind in (list, tuple) and isinstance(value, str | Mapping):
        return False
    items = value.values() if kind is dict else value if isinstance(value, list | tuple) else ()
    return not inner or all(_is(item, inner[kind is dict]) for item in items)


def _describe(hint: Any) -> str:
    kind, inner = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        return " or ".join(map(_describe, inner))
    if kind not in _KINDS:
        return " or ".join(map(repr, inner)) if not isinstance(kind, type) else f"a {kind.__name__}"
    return _KINDS[kind][0] + (f" of {inner[kind is dict].__name__}" if inner else "")
