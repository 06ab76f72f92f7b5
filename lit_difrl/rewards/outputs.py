"""Comparing what a program printed or returned with what a test expects."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Any

TOLERANCE = Decimal("1e-6")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_MAX_NUMBER_LENGTH = 10_000


def same_output(output: str, expected: str) -> bool:
    """Compare by whitespace-split tokens: integers as text, and decimals within the tolerance."""
    wanted = expected.split()
    tokens = output.split(maxsplit=len(wanted))
    return len(tokens) == len(wanted) and all(map(_same_token, tokens, wanted))


def same_value(value: Any, expected: Any) -> bool:
    """Compare two JSON values in the same way."""
    if isinstance(expected, list):
        same_shape = isinstance(value, list) and len(value) == len(expected)
        return same_shape and all(map(same_value, value, expected))
    if isinstance(expected, dict):
        same_shape = isinstance(value, dict) and value.keys() == expected.keys()
        return same_shape and all(same_value(value[key], expected[key]) for key in expected)
    numbers = isinstance(value, int | float) and isinstance(expected, int | float)
    return value == expected or (numbers and _same_token(repr(value), repr(expected)))


def _same_token(token: str, expected: str) -> bool:
    if token == expected:
        return True
    if not all(len(t) < _MAX_NUMBER_LENGTH and _NUMBER.fullmatch(t) for t in (token, expected)):
        return False
    error = abs(Decimal(token) - Decimal(expected))
    if _INTEGER.fullmatch(expected):
        # No relative tolerance, which would let a large integer be off by one.
        return not _INTEGER.fullmatch(token) and error <= TOLERANCE
    return error <= TOLERANCE * max(Decimal(1), abs(Decimal(expected)))
