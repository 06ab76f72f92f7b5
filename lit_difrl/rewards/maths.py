"""The `math` grader: math-verify, with its known blind spots covered."""

from __future__ import annotations

import functools
import logging
import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

import math_verify
import sympy

from lit_difrl.rewards.answers import (
    boxed_answer,
    final_text,
    gold_answer,
    plain_number,
    stated_answer,
)
from lit_difrl.types import Grade, Response, Row

# The worker's CPU limit replaces math-verify's time-out, whose absence it would warn about.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_DECIMAL_TOLERANCE = 1e-4
_EXACT_TOLERANCE = 1e-40
_DROP_UNITS = math_verify.LatexExtractionConfig(boxed_match_priority=0)
_KEEP_UNITS = replace(
    _DROP_UNITS, normalization_config=replace(_DROP_UNITS.normalization_config, units=False)
)
_DELIMITERS = re.compile(r"(?<!\\)\$|(?<!\\)\\[()\[\]]")
_TEXT_COMMAND = re.compile(r"\\(?:text|math)(?:bf|rm|it|normal)?\s*\{([^{}]*)\}")
_SPACING = re.compile(r"\s+|\\[,;!]|\\left|\\right")
_E_NOTATION = re.compile(r"[-+]?\d+(?:\.\d+)?[eE][-+]?\d{1,3}")
_PROSE = re.compile(r"(?<![\\{a-zA-Z])(?!(?:and|or|sqrt|pi)\b)[a-zA-Z]{2,}")
_WORDS_AFTER_NUMBER = re.compile(r"(?<=\d) +(?!(?:and|pi|\w*illion|thousand|hundred)\b)[a-z]{3,}$")
_ENDS_IN_VARIABLE = re.compile(r"(?<![a-zA-Z\\])[a-zA-Z]$")
_BASE = re.compile(r"(?<=\d)_\{?(\d+)\}?$")
_SENTENCE_END = re.compile(r"(?<=[^\s.])\.\s")
_VALUE = re.compile(
    r"\$(?!\d[\d,.]*\s+[a-z]{2})([^$]+)\$(?!\d)|\\\((.+?)\\\)|(-?\$?\d[\d,]*(?:\.\d+)?(?:/\d+)?%?)"
)


class MathGrader:
    """Right if the response's final answer equals the gold answer as mathematics.

    Args:
        require_box: Count an answer only if it is in a `\\boxed{}`.
    """

    def __init__(self, require_box: bool = False) -> None:
        self.require_box = require_box

    def __call__(self, response: Response, row: Row) -> Grade | None:
        if row.answer is None:
            return None
        text, gold = final_text(response, row), gold_answer(row.answer)
        answer = boxed_answer(text)
        if answer is None and not self.require_box:
            answer = _unboxed_answer(text, gold)
        correct = answer is not None and equal_answers(answer, gold)
        return Grade(float(correct), correct, answer)


def gold_parses(response: Response, row: Row) -> bool:
    return _parse(_bare(gold_answer(row.answer or ""))) is not None


def equal_answers(answer: str, gold: str) -> bool:
    answer, gold = _bare(answer), _bare(gold)
    if plain_number(gold) is not None:
        answer = _WORDS_AFTER_NUMBER.sub("", answer)
    numbers = plain_number(answer), plain_number(gold)
    if None not in numbers and (numbers[0] == numbers[1] or "." not in answer + gold):
        return numbers[0] == numbers[1]
    if _as_text(answer) == _as_text(gold):
        return bool(answer)
    # math-verify drops a number's base, and takes the t of 2t for a unit.
    if len({base for each in (answer, gold) for base in _BASE.findall(each)}) > 1:
        return False
    keep_units = bool(_ENDS_IN_VARIABLE.search(gold))
    parsed, parsed_gold = _parse(answer, keep_units), _parse(gold, keep_units)
    if parsed is None or parsed_gold is None:
        return False
    # The magnitudes come first, because they settle most wrong answers without SymPy's slow search.
    return _same_magnitudes(parsed, parsed_gold) and math_verify.verify(
        parsed_gold, parsed, timeout_seconds=None
    )


def _unboxed_answer(text: str, gold: str) -> str | None:
    """The answer that the text states, or else its last number or formula."""
    stated = stated_answer(text)
    candidate = _SENTENCE_END.split(stated)[0] if stated else text
    candidate = candidate.replace("**", "").strip().removesuffix(".")
    if _as_text(_bare(candidate)) == _as_text(_bare(gold)):
        return candidate
    if candidate and "\n" not in candidate and not _PROSE.search(_TEXT_COMMAND.sub("", candidate)):
        return candidate
    head = _PROSE.split(candidate)[0].rstrip(" ,;(")
    if stated and re.search(r"\d", head) and head.count("{") == head.count("}"):
        return head
    if stated and (value := _VALUE.search(candidate)):
        return next(filter(None, value.groups())).rstrip(",")
    found = math_verify.parse(text, parsing_timeout=None)
    return found[-1] if found and isinstance(found[-1], str) else None


def _bare(answer: str) -> str:
    answer = _DELIMITERS.sub("", answer).replace("−", "-").strip()
    # As LaTeX, 1e-5 would be Euler's number less five.
    return f"{Decimal(answer):f}" if _E_NOTATION.fullmatch(answer) else answer


def _as_text(answer: str) -> str:
    return _SPACING.sub("", _TEXT_COMMAND.sub(r"\1", answer))


@functools.lru_cache(maxsize=4096)
def _parse(answer: str, keep_units: bool = False) -> Any:
    """The SymPy form of a whole answer, or None. Bare, math-verify would pick out a part of it."""
    number = plain_number(answer)
    latex = " ".join(answer.split()) if number is None else f"{number:f}"
    found = math_verify.parse(
        f"\\boxed{{{latex}}}",
        [_KEEP_UNITS if keep_units else _DROP_UNITS],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _same_magnitudes(answer: Any, gold: Any) -> bool:
    """math-verify's tolerances are absolute, so it takes any two tiny numbers to be equal."""
    values, gold_values = map(_values, _at_one_point(answer, gold))
    if not values or not gold_values:
        return True
    rounded = answer.has(sympy.Float) or gold.has(sympy.Float)
    tolerance = _DECIMAL_TOLERANCE if rounded else _EXACT_TOLERANCE
    return all(
        any(abs(value - other) <= tolerance * abs(value) for other in others)
        for some, others in ((values, gold_values), (gold_values, values))
        for value in some
    )


def _at_one_point(answer: Any, gold: Any) -> tuple[Any, Any]:
    """Two formulas with numbers for their variables. If they differ there, they are not equal."""
    pair = answer, gold
    # A lone symbol may be a word, or Euler's number, which math-verify compares by name.
    if not all(isinstance(each, sympy.Expr) and not each.is_Symbol for each in pair):
        return pair
    symbols = answer.free_symbols | gold.free_symbols
    names = sorted({symbol.name.lower() for symbol in symbols})
    point = {s: sympy.Rational(101 + 10 * names.index(s.name.lower()), 73) for s in symbols}
    return answer.subs(point), gold.subs(point)


def _values(expression: Any) -> list[Any] | None:
    """The value of each element to 50 digits, or None unless all are finite numbers."""
    if isinstance(expression, sympy.Eq):
        return _values(expression.rhs) if expression.lhs.is_Symbol else None
    if isinstance(expression, sympy.Interval):
        parts = [end for end in (expression.start, expression.end) if end.is_finite]
    elif isinstance(expression, sympy.Tuple | sympy.FiniteSet | sympy.Union):
        parts = list(expression.args)
    elif isinstance(expression, sympy.MatrixBase):
        parts = expression.flat()
    # An unevaluated factor is a percent sign, which math-verify lets an answer leave out.
    elif isinstance(expression, sympy.Expr) and not expression.has(sympy.UnevaluatedExpr):
        try:
            value = expression.doit().evalf(50, strict=True)
        except (ArithmeticError, TypeError, ValueError):
            return None
        return [value] if value.is_number and value.is_finite else None
    else:
        return None
    values = [_values(part) for part in parts]
    return None if None in values else [value for part in values for value in part or ()]
