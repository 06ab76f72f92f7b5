"""The description of a grader, which a worker process turns into a callable."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from lit_difrl.bounds import Bounds, SignedWeight
from lit_difrl.errors import UserError, require, require_types

BUILT_IN = {
    "math": "lit_difrl.rewards.maths.MathGrader",
    "choice": "lit_difrl.rewards.choice.ChoiceGrader",
    "exact": "lit_difrl.rewards.exact.ExactGrader",
    "code": "lit_difrl.rewards.code.CodeGrader",
    "countdown": "lit_difrl.rewards.countdown.grade_countdown",
    "sudoku": "lit_difrl.rewards.sudoku.grade_sudoku",
}
_SETTINGS = {"name", "class_path", "args", "init_args", "weight", "timeout"}


@dataclass(frozen=True)
class GraderSpec:
    """One grader of a row."""

    name: str
    """A built-in grader, such as `math`, or the import path of your own function or class."""
    args: dict[str, Any] = field(default_factory=dict, hash=False)
    """Keyword arguments for the class's constructor, or for every call of the function."""
    weight: SignedWeight = 1.0
    """A row's reward is the weighted sum of its graders' rewards."""
    timeout: Annotated[float, Bounds(0, 1e6, above=True)] | None = None
    """CPU seconds for one response. By default 30 for your own, none for `code`, which limits
    each test, and 5 for the other built-in ones."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not (self.name in BUILT_IN or "." in self.name):
            raise UserError(
                f"Unknown grader {self.name!r}. Use {', '.join(BUILT_IN)}, or the import path "
                "of your own, such as my_rewards.my_function."
            )
        require(
            f"Grader {self.name!r}",
            (_is_json_mapping(self.args), "its arguments must be a mapping of plain values"),
        )
        require_types(f"Grader {self.name!r}", GraderSpec, vars(self))

    @classmethod
    def parse(cls, value: str | Callable[..., Any] | Mapping[str, Any] | GraderSpec) -> GraderSpec:
        """Read a name, a callable, or a mapping with either as its `name` or `class_path`."""
        if isinstance(value, GraderSpec):
            return value
        if not isinstance(value, Mapping):
            value = {"name": value}
        unknown = [key for key in value if key not in _SETTINGS]
        require(
            f"Grader {dict(value)!r:.200}",
            (not unknown, f"unknown settings {unknown}; its own arguments go under init_args"),
            (("name" in value) != ("class_path" in value), "give either name or class_path"),
            (not ("args" in value and "init_args" in value), "give either args or init_args"),
        )
        name = value.get("name", value.get("class_path"))
        args = value.get("args", value.get("init_args")) or {}
        settings = args, value.get("weight", 1.0), value.get("timeout")
        return PickledGrader.of(name, *settings) if callable(name) else cls(name, *settings)

    @property
    def class_path(self) -> str:
        return BUILT_IN.get(self.name, self.name)

    @property
    def key(self) -> str:
        """Equal for two specs that build the same callable."""
        return json.dumps([self.class_path, self.args]) if self.args else self.class_path

    @property
    def cpu_seconds(self) -> float | None:
        if self.timeout is not None or self.class_path == BUILT_IN["code"]:
            return self.timeout
        return 5.0 if self.class_path in BUILT_IN.values() else 30.0


@dataclass(frozen=True)
class PickledGrader(GraderSpec):
    """A grader that was given as an object, which a worker may have no way to import."""

    digest: str = field(default="", repr=False)
    pickled: bytes = field(default=b"", repr=False, compare=False)

    @classmethod
    def of(cls, grader: Any, args: Any, weight: Any, timeout: Any) -> PickledGrader:
        import cloudpickle

        named = grader if hasattr(grader, "__qualname__") else type(grader)
        name = f"{named.__module__}.{named.__qualname__}"
        try:
            pickled = cloudpickle.dumps(grader)
        except Exception as error:  # Any object's own pickling may raise anything.
            raise UserError(
                f"Cannot send grader {name!r} to the grading processes: {error}. Give a class"
                " instead, and create that object in its constructor."
            ) from None
        return cls(name, args, weight, timeout, hashlib.sha256(pickled).hexdigest(), pickled)

    @property
    def key(self) -> str:
        return super().key + self.digest


def _is_json_mapping(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return isinstance(value, dict)
