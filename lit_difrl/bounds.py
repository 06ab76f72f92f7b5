"""The values that a setting may take, declared in its annotation.

    kl_weight: Weight = 0.01
    tokens: Annotated[int, Bounds(1, 32)] = 3
    noise: Literal["mask", "uniform"] = "mask"

A bare `float` must be finite, and a bare `int` whole. `errors.require_types` enforces them all.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

FINITE = 1e30
"""Leaves room for a product inside fp32."""
NO_LIMIT = 2**53
"""Stands for any larger whole number, and for infinity: it is safe in slices, ranges and int64."""
_TELLING = 1000  # a higher ceiling is mentioned only to whoever exceeds it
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


@dataclass(frozen=True, repr=False)
class Bounds:
    """From `low` to `high`, both included unless `above` or `below` says otherwise."""

    low: float = -FINITE
    high: float = FINITE
    above: bool = False
    below: bool = False
    fractions: bool = False
    """Whether Python code may give an `int` setting a fraction, such as 3% of a run's steps."""

    def __contains__(self, value: Any) -> bool:
        over = value > self.low if self.above else value >= self.low
        return bool(over and (value < self.high if self.below else value <= self.high))

    def __repr__(self) -> str:
        """As `--help` shows it."""
        return self.words()

    def words(self, too_high: bool = False) -> str:
        low = f"{'above' if self.above else 'at least'} {self.low:.10g}"
        high = f"{'below' if self.below else 'at most'} {self.high:.10g}"
        if self.low < -_TELLING:
            return f"a finite number from {self.low:g} to {self.high:g}"
        if self.high > _TELLING:
            return high if too_high else low.replace("at least 0", "0 or more")
        if self.above or self.below:
            return f"{low} and {high}"
        return f"between {self.low:g} and {self.high:g}"


Count = Annotated[int, Bounds(1, 10**6)]
"""So many things are made, so it cannot be endless."""
Limit = Annotated[int, Bounds(1, math.inf)]
"""A cap or an interval, which need never be reached."""
LimitOrZero = Annotated[int, Bounds(0, math.inf)]
Share = Annotated[float, Bounds(0, 1)]
PositiveShare = Annotated[float, Bounds(0, 1, above=True)]
Positive = Annotated[float, Bounds(0, above=True)]
Ceiling = Annotated[float, Bounds(0, math.inf, above=True)]
"""A clip or a budget. Infinity: none."""
Margin = Annotated[float, Bounds(0, math.inf)]
Weight = Annotated[float, Bounds(0, 1e9)]
"""Multiplies a loss or a step. The square of a gradient must still fit in fp32."""
PositiveWeight = Annotated[float, Bounds(1e-12, 1e9)]
SignedWeight = Annotated[float, Bounds(-1e9, 1e9)]
Divisor = Annotated[float, Bounds(1e-12, 1e6)]
"""Divides logits or a loss. Beyond these they overflow, or excluded tokens come back."""


def settle(name: str, value: Any, hint: Any, problems: list[str], null: str = "") -> Any:
    """`value` as the code can use it. What is out of bounds is added to `problems`.

    A whole number becomes an int, and a huge limit no limit. The items of lists and dicts are only
    checked. All that is neither a number nor a choice is left to `fits`.
    """
    kind, inner = get_origin(hint) or hint, get_args(hint)
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    if kind in (Union, UnionType):
        null = ", or null" if NoneType in inner else ""
        for option in inner:
            if option is not int or float not in inner:
                value = settle(name, value, option, problems, null)
    elif kind is Literal and isinstance(value, str) and value not in inner:
        problems.append(f"{name} must be one of {', '.join(inner)}{null}, not {value!r:.60}")
    elif kind is dict and inner and isinstance(value, Mapping):
        for key, item in value.items():
            settle(f"{name}.{key}", item, inner[1], problems)
    elif kind in (list, tuple) and inner and is_sequence:
        if kind is tuple and ... not in inner and len(value) != len(inner):
            problems.append(f"{name} must hold {len(inner)} values")
        for item in value:
            settle(name, item, inner[0], problems)
    elif kind in (Annotated, int, float) and isinstance(value, Real):
        kind, bounds = inner or (kind, Bounds())
        number: Any = value
        if number not in bounds:
            problems.append(f"{name} must be {bounds.words(number > bounds.high)}{null}")
        elif bounds.high == math.inf and number > (NO_LIMIT if kind is int else FINITE):
            return NO_LIMIT if kind is int else math.inf
        elif kind is int and number % 1 == 0:
            return value if isinstance(value, bool) else int(number)
        elif kind is int and not bounds.fractions:
            problems.append(f"{name} must be a whole number{null}")
    return value


def fits(value: Any, hint: Any) -> bool:
    """Whether it is of the kind that the hint asks for, whatever its bounds."""
    kind, inner = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        return any(fits(value, option) for option in inner)
    if kind is bool:
        return not isinstance(value, str)  # "false" is true
    if kind not in _KINDS:
        return kind is Any or not isinstance(kind, type) or isinstance(value, kind)
    if not isinstance(value, _KINDS[kind][1]):
        return False
    if kind in (list, tuple) and isinstance(value, str | Mapping):
        return False
    if kind is dict and inner:
        return all(fits(key, inner[0]) and fits(item, inner[1]) for key, item in value.items())
    return not (inner and isinstance(value, list | tuple)) or all(fits(x, inner[0]) for x in value)


def describe(hint: Any, inside: bool = False) -> str:
    kind, inner = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        return " or ".join(describe(option, inside) for option in inner)
    if kind is Literal:
        return " or ".join(map(repr, inner))
    if kind is not NoneType and (inside or kind not in _KINDS):
        return "a " * (not inside) + kind.__name__
    items = f" of {describe(inner[kind is dict], inside=True)}" if inner else ""
    return _KINDS[kind][0] + items + " by name" * (kind is dict)
