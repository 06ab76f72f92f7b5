"""Proxies: how the tests hold a program's functions and objects, and how it holds theirs."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from functools import partialmethod
from typing import Any

from lit_difrl.rewards.sandbox.values import contents, refill

_COMPARISONS = ("eq", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_SCALING = ("mul", "rmul", "truediv", "pow")
_BASES = (int, str, tuple, list, dict, set, types.GeneratorType)
_READABLE = ("__name__", "__doc__", "__dict__")


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda right, left: function(left, right)


def _call(function: Callable[..., Any], keywords: tuple[str, ...], *values: Any) -> Any:
    named = dict(zip(keywords, values, strict=False))
    return function(*values[len(keywords) :], **named)


def _run(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)


_BINARY = {name: getattr(operator, f"__{name}__") for name in _COMPARISONS + _ARITHMETIC}
_BINARY |= {f"r{name}": _reflected(_BINARY[name]) for name in _ARITHMETIC}
_FORWARDED: dict[str, Any] = {
    **{f.__name__: f for f in (bool, int, float, str, repr, format, hash, abs, round, len)},
    **{f.__name__: f for f in (iter, next, reversed, setattr, delattr)},
    **{name: getattr(operator, name) for name in ("neg", "getitem", "setitem", "delitem")},
    "instancecheck": _reflected(isinstance),
    "subclasscheck": _reflected(issubclass),
    "enter": lambda manager: manager.__enter__(),
    "contains": operator.contains,
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **_FORWARDED,
    **_BINARY,
    "call": _call,
    "getattr": getattr,
    "exit": lambda manager, kind, error: manager.__exit__(kind, error, None),
    "await": _run,
    "contents": contents,
    "base": lambda value: next((base for base in _BASES if isinstance(value, base)), object),
    "refill": lambda owner, name, content: refill(getattr(owner, name), content),
}
"""What a proxy can ask of the process that holds its object, which is the first operand."""


def _ask(proxy: Proxy, name: str, *operands: Any) -> Any:
    return proxy._request(name, proxy, *operands)


class Proxy:
    """An object of the other process. Whatever is done to the proxy is done there."""

    _request: Callable[..., Any]

    def __init__(self, request: Callable[..., Any]) -> None:
        vars(self)["_request"] = request

    def __getattr__(self, name: str) -> Any:
        # Libraries probe for hooks, such as NumPy's `__array_interface__`, and obey them.
        if name.startswith("__") and name not in _READABLE:
            raise AttributeError(name)
        return self._request("getattr", self, name)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self._request("call", self, tuple(named), *named.values(), *arguments)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        return self._request("exit", self, kind, error)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` asks this, so that a named tuple is still a tuple."""
        return self._request("base", self)


class GuardedProxy(Proxy):
    """A program's object, which is never asked how it compares with a value of the tests."""

    def _operate(self, name: str, other: Any) -> Any:
        foreign, own = isinstance(other, Proxy), _plain(self)
        if own is not None and not foreign:
            return _BINARY[name](own, other)
        if own is not None and name in _COMPARISONS and (theirs := _plain(other)) is not None:
            return _BINARY[name](own, theirs)
        if foreign:
            return self._ask_honestly(name, other) if name == "eq" else _ask(self, name, other)
        # A vector may be scaled, but must not become the number that a test goes on to compare.
        scaled = _ask(self, name, other) if name in _SCALING else None
        return scaled if isinstance(scaled, Proxy) else NotImplemented

    def __contains__(self, item: Any) -> Any:
        own = _plain(self)
        return self._ask_honestly("contains", item) if own is None else item in own

    def _ask_honestly(self, name: str, other: Any) -> Any:
        """Fail the test if the object would say yes to anything at all."""
        try:
            cheats = bool(_ask(self, name, object()))
        except Exception:  # An honest method may assume its operand's type.
            cheats = False
        if cheats:
            raise AssertionError
        return _ask(self, name, other)


def _plain(proxy: Proxy) -> Any:
    value = proxy._request("contents", proxy)
    return None if isinstance(value, Proxy) else value


for _name in (*_FORWARDED, *_BINARY):
    setattr(Proxy, f"__{_name}__", partialmethod(_ask, _name))
for _name in _BINARY:
    setattr(GuardedProxy, f"__{_name}__", partialmethod(GuardedProxy._operate, _name))
