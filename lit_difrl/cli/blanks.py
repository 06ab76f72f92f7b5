"""Finds settings left blank. YAML reads them as null, which jsonargparse allows for any type."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import is_dataclass
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from jsonargparse import ArgumentParser, Namespace

from lit_difrl.cli.help import options
from lit_difrl.errors import UserError


def refuse_blanks(parser: ArgumentParser, config: Namespace) -> None:
    settings: Any = config.as_dict()
    for name, action in options(parser).items():
        value, parts = settings, name.split(".")
        for depth, part in enumerate(parts):
            if value is None:
                raise _blank(".".join(parts[:depth]))
            value = value.get(part, {})
        for blank in _blanks(name, value, getattr(action, "_typehint", Any)):
            raise _blank(blank)


def _blanks(name: str, value: Any, hint: Any) -> Iterator[str]:
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    value = value.as_dict() if isinstance(value, Namespace) else value
    if value is None and not {NoneType, Any} & set(kinds):
        yield name
    elif isinstance(value, dict) and "class_path" in value and not _is_plain(kinds):
        yield from _in_class(name, value.get("init_args") or {}, resolve_name(value["class_path"]))
    elif isinstance(value, dict | list):
        for kind in kinds:
            if is_dataclass(kind) and isinstance(value, dict):
                yield from _in_class(name, value, kind)
            elif get_origin(kind) is type(value):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    yield from _blanks(f"{name}.{key}", item, get_args(kind)[-1])


def _is_plain(kinds: tuple[Any, ...]) -> bool:
    """Whether the parser took the value as it is, and so has not checked its class_path."""
    return any(kind is Any or get_origin(kind) is dict for kind in kinds)


def _in_class(name: str, arguments: dict[str, Any], kind: Any) -> Iterator[str]:
    try:
        hints = get_type_hints(kind if is_dataclass(kind) else kind.__init__)
    except (NameError, TypeError):  # another library's annotations need not resolve
        return
    for key, parameter in inspect.signature(kind).parameters.items():
        if key in arguments and not (arguments[key] is None and parameter.default is None):
            yield from _blanks(f"{name}.{key}", arguments[key], hints.get(key, Any))


def _blank(name: str) -> UserError:
    return UserError(f"{name} is blank or null. Give it a value, or remove the line.")
