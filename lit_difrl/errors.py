"""The errors that lit-difrl raises on purpose, and the checks of settings that raise them."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from functools import cache, wraps
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from lit_difrl.bounds import settle

Init = TypeVar("Init", bound=Callable[..., None])
_KINDS: dict[Any, tuple[str, Any]] = {
    NoneType: ("None", NoneType),
    int: ("a whole number", Real),
    float: ("a number", Real),
    str: ("a string", str),
    Literal: ("a string", str),
    dict: ("a dict", Mapping),
    list: ("a list", Iterable),
    tuple: ("a list", Iterable),
}
"""What an annotation asks for, and all that has always served as one."""
_PATHS = {"name", "teacher", "reference", "model", "pretrained", "source", "path", "file"}
"""The settings that may name a file or a folder, and so take a `Path` too."""


class UserError(ValueError):
    """A mistake in the user's settings or files. The CLI prints its message with no traceback."""


class Interrupted(Exception):
    """A stop signal arrived, and the rollout or evaluation under way was abandoned."""


def require(owner: str, *checks: tuple[bool, str]) -> None:
    """Raise one `UserError` with the message of every check that does not hold."""
    problems = [message for holds, message in checks if not holds]
    if problems:
        raise UserError(f"{owner}: " + "; ".join(problems))


def did_you_mean(given: str, names: Iterable[str], otherwise: str = "", cutoff: float = 0.6) -> str:
    """The question for a message, with the name that is closest to a misspelt one."""
    close = get_close_matches(given, list(names), 1, cutoff)
    return f"Did you mean {close[0]}?" if close else otherwise


def nearest(given: str, names: Iterable[str]) -> str:
    return ", ".join(get_close_matches(given, list(names), cutoff=0)) or "none"


def require_types(owner: str, cls: Any, arguments: dict[str, Any], **wider: Any) -> None:
    """Refuse the arguments of `cls` that are not of their annotated kind, or are out of bounds.

    `wider` has the hints of those for which Python code may give more than a config can.
    """
    init = cls.__init__ if isinstance(cls, type) else cls
    for name in _PATHS & arguments.keys():
        if isinstance(arguments[name], os.PathLike):
            arguments[name] = os.fspath(arguments[name])
    hints = _hints(init, bounds=False) | wider
    wrong = [name for name in arguments if name in hints and not _is(arguments[name], hints[name])]
    require(
        owner,
        *((False, f"{x} must be {_describe(hints[x])}, not {arguments[x]!r:.60}") for x in wrong),
    )
    require_bounds(owner, _hints(init, bounds=True), arguments)


def require_bounds(owner: str, hints: Mapping[str, Any], settings: dict[str, Any]) -> None:
    """Refuse every value that its hint rules out, and make `4.0` an int where one is wanted."""
    problems: list[str] = []
    for name, hint in hints.items():
        if settings.get(name) is not None:
            settings[name] = settle(name, settings[name], hint, problems)
    require(owner, *((False, problem) for problem in dict.fromkeys(problems)))


def checked(owner: str | None = None) -> Callable[[Init], Init]:
    """Apply `require_types` to the arguments of an `__init__`. None: under the class's name."""

    def decorate(init: Init) -> Init:
        signature = inspect.signature(init)

        @wraps(init)
        def checking(self: Any, *args: Any, **kwargs: Any) -> None:
            given = signature.bind(self, *args, **kwargs)
            require_types(owner or type(self).__name__, init, given.arguments)
            init(*given.args, **given.kwargs)

        return cast(Init, checking)

    return decorate


def declared(cls: Any) -> dict[str, Any]:
    """The hints, with their bounds, of what `cls` and its bases take. A user's may be loose."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("lit_difrl.")]
    return {k: hint for base in ours for k, hint in _hints(base.__init__, bounds=True).items()}


@cache
def _hints(init: Any, bounds: bool) -> dict[str, Any]:
    return get_type_hints(init, include_extras=bounds)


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
    if kind is dict and inner:
        return all(_is(key, inner[0]) and _is(item, inner[1]) for key, item in value.items())
    return not (inner and isinstance(value, list | tuple)) or all(_is(x, inner[0]) for x in value)


def _describe(hint: Any, inside: bool = False) -> str:
    kind, inner = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        return " or ".join(_describe(option, inside) for option in inner)
    if kind is Literal:
        return " or ".join(map(repr, inner))
    if inside or kind not in _KINDS:
        return "a " * (not inside) + kind.__name__
    items = f" of {_describe(inner[kind is dict], inside=True)}" if inner else ""
    return _KINDS[kind][0] + items + " by name" * (kind is dict)
