"""Building graders and combining their verdicts. This runs inside a worker process."""

from __future__ import annotations

import functools
import importlib
import inspect
import math
import os
import pickle
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lit_difrl.errors import UserError
from lit_difrl.rewards.spec import GraderSpec, PickledGrader
from lit_difrl.types import Grade, Response, Row

OVERLONG_PROMPT = Grade(0.0, False, reason="the prompt is too long")
"""The model never saw such a prompt, and evaluation counts it as wrong."""

Grader = Callable[[Response, Row], "float | bool | Grade | None"]


def build_grader(spec: GraderSpec) -> Grader:
    try:
        target = _load(spec)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"Cannot import grader {spec.name!r}: {describe(error)}. It must be a function or "
            f"class in an installed module, or in a .py file in {os.getcwd()}. If it is in the "
            "script that is running, give the function itself in place of its name."
        ) from None
    try:
        is_class = inspect.isclass(target)
        grader = target(**spec.args) if is_class else functools.partial(target, **spec.args)
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot build grader {spec.name!r}: {describe(error)}") from None
    try:
        inspect.signature(grader).bind("response", "row")
    except (TypeError, ValueError) as error:
        raise UserError(
            f"Grader {spec.name!r} must be callable as f(response, row), with the arguments "
            f"{list(spec.args)}: {error}"
        ) from None
    return grader


def run_grader(name: str, grader: Grader, response: Response, row: Row) -> Grade:
    """One grader's verdict as a `Grade` of plain values, whatever it returns or raises."""
    try:
        return _as_grade(grader(response, row))
    except (Exception, SystemExit) as error:
        return Grade(failure=f"{name}: {describe(error)}")


def combine(specs: Sequence[GraderSpec], grades: Sequence[Grade]) -> Grade:
    """Sum the weighted rewards. The first grader that says right or wrong decides `correct`."""
    for grade in grades:
        # A sum with a term missing would not compare with the rest of its group.
        if grade.failure is not None and grade.reward is None:
            return grade
    rewards = [(s.weight, g.reward) for s, g in zip(specs, grades, strict=True)]
    given = [(weight, reward) for weight, reward in rewards if reward is not None]
    if not given:
        return Grade()
    total = sum(weight * reward for weight, reward in given)
    if not math.isfinite(total):
        return Grade(failure=f"the weighted rewards sum to {total}")
    decider = next((g for g in grades if g.correct is not None), None)
    return Grade(
        reward=total,
        correct=decider.correct if decider else given[0][1] >= 1,
        extracted=next((g.extracted for g in grades if g.extracted is not None), None),
        failure=next((g.failure for g in grades if g.failure is not None), None),
        reason=next((g.reason for g in ([decider] if decider else grades) if g.reason), None),
    )


def describe(error: BaseException) -> str:
    """One line, with the place in the user's own code if the error came from there."""
    if isinstance(error, UserError):
        return str(error)
    package = os.path.dirname(os.path.dirname(__file__))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((package, "<", os.path.dirname(importlib.__file__)))
    ]
    place = f" ({os.path.basename(frames[0].filename)}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:300]}{place}"


def _load(spec: GraderSpec) -> Any:
    if isinstance(spec, PickledGrader):
        return pickle.loads(spec.pickled)
    module, _, name = spec.class_path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _as_grade(verdict: Any) -> Grade:
    if hasattr(verdict, "item"):  # A NumPy or torch scalar.
        verdict = verdict.item()
    if isinstance(verdict, bool):
        verdict = Grade(correct=verdict)
    elif not isinstance(verdict, Grade):
        verdict = Grade(reward=verdict)
    if verdict.reward is None and verdict.correct is not None:
        verdict = replace(verdict, reward=float(verdict.correct))
    reward = verdict.reward
    if reward is not None and not (hasattr(reward, "__float__") and math.isfinite(reward)):
        raise UserError(f"returned {reward!r:.60}, not a finite number, a bool, a Grade or None")
    return Grade(
        reward=None if reward is None else float(reward),
        correct=None if verdict.correct is None else bool(verdict.correct),
        extracted=None if verdict.extracted is None else str(verdict.extracted),
        failure=None if verdict.failure is None else str(verdict.failure),
        reason=None if verdict.reason is None else str(verdict.reason),
    )
