"""The module's arguments as plain values, as `hparams` and a checkpoint hold them, and back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from inspect import signature
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any

from torch.optim import Optimizer

from lit_difrl.errors import UserError
from lit_difrl.policy import Drafter, Lora, PolicyConfig
from lit_difrl.sampling import Decoding, EngineConfig
from lit_difrl.training.update import UpdateConfig
from lit_difrl.types import Configurable

_SETTINGS = (PolicyConfig, Lora, Drafter, Decoding, EngineConfig, UpdateConfig)


def describe(value: Any) -> Any:
    """An object becomes its `class_path` and `init_args`, as in a config."""
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)  # type: ignore[arg-type]
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, Mapping):
        return {str(name): describe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    arguments = None
    if isinstance(value, Configurable):
        arguments = value.init_args
    elif isinstance(value, Optimizer):
        arguments = {
            k: v for k, v in value.defaults.items() if k in signature(type(value)).parameters
        }
    elif is_dataclass(value):
        arguments = {field.name: getattr(value, field.name) for field in fields(value)}
    return {"class_path": _path(type(value)), "init_args": describe(arguments)}


def build(value: Any, argument: str) -> Any:
    """Undo `describe`. Only classes that are already imported, so that a file runs no code."""
    if isinstance(value, list):
        return [build(item, argument) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"class_path", "init_args"}:
        return {name: build(item, argument) for name, item in value.items()}
    known: list[Any] = [*_SETTINGS, *_subclasses(Configurable), *_subclasses(Optimizer)]
    cls = {_path(x): x for x in known}.get(value["class_path"])
    if cls is None:
        raise UserError(
            f"The checkpoint's {argument} needs a {value['class_path']}. If that is an objective, "
            f"a schedule or an optimizer, import it first. Otherwise pass {argument}=... yourself."
        )
    make = partial(cls, **build(value["init_args"], argument))
    return make if issubclass(cls, Optimizer) else make()


def _subclasses(base: Any) -> Iterator[type]:
    for cls in base.__subclasses__():
        yield from (cls, *_subclasses(cls))


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
