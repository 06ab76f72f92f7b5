"""The errors that lit-difrl raises on purpose, and the checks of settings that raise them."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from functools import cache, wraps
from typing import Any, Literal, TypeVar, cast, get_origin, get_type_hints

from lit_difrl.bounds import describe, fits, settle

Init = TypeVar("Init", bound=Callable[..., None])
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
    init = cls.__init__ if inspect.isclass(cls) else cls
    hints = _hints(init, bounds=False) | wider
    for name in hints.keys() & arguments.keys():
        if name in _PATHS and isinstance(arguments[name], os.PathLike):
            arguments[name] = os.fspath(arguments[name])
        elif _is_read_lazily(arguments[name]) and fits([], hints[name]):
            arguments[name] = list(arguments[name])
    wrong = [name for name in arguments if name in hints and not fits(arguments[name], hints[name])]
    require(
        owner,
        *((False, f"{x} must be {describe(hints[x])}, not {arguments[x]!r:.60}") for x in wrong),
    )
    require_bounds(owner, _hints(init, bounds=True) | wider, arguments)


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
            # A subclass with a `check` of its own may have added choices.
            judges = not _is_ours(getattr(type(self), "check", init))
            wider = dict.fromkeys(_choices(init) if judges else (), str)
            require_types(owner or type(self).__name__, init, given.arguments, **wider)
            init(*given.args, **given.kwargs)

        return cast(Init, checking)

    return decorate


def declared(cls: Any) -> dict[str, Any]:
    """The hints, with their bounds, of what `cls` and its bases take. A user's may be loose."""
    inits = [base.__init__ for base in reversed(cls.__mro__) if _is_ours(base)]
    loose = () if _is_ours(cls) else [name for init in inits for name in _choices(init)]
    return {k: x for init in inits for k, x in _hints(init, bounds=True).items() if k not in loose}


def _is_ours(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("lit_difrl.")


def _choices(init: Any) -> list[str]:
    return [k for k, hint in _hints(init, bounds=False).items() if get_origin(hint) is Literal]


def _is_read_lazily(value: Any) -> bool:
    """Such as a generator, whose items could be neither checked nor read twice."""
    settled = isinstance(value, str | Mapping | list | tuple) or hasattr(value, "ndim")
    return isinstance(value, Iterable) and not settled


@cache
def _hints(init: Any, bounds: bool) -> dict[str, Any]:
    return get_type_hints(init, include_extras=bounds)
