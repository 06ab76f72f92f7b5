"""Accuracy and its standard error, from grades as they arrive."""

from __future__ import annotations

import math
from collections import Counter

from lit_difrl.types import Grade


class Tally:
    def __init__(self) -> None:
        self.rows = self.failures = self.ungraded = 0
        self._reward = 0.0
        self._graded: Counter[str] = Counter()
        self._correct: Counter[str] = Counter()

    @property
    def graded(self) -> int:
        return self._graded.total()

    def add(self, row_id: str, grade: Grade) -> None:
        self.rows += 1
        self.failures += grade.failure is not None
        self.ungraded += grade.failure is None and grade.correct is None
        if grade.correct is not None:
            self._graded[row_id] += 1
            self._correct[row_id] += grade.correct
            self._reward += grade.reward or 0.0

    def summary(self) -> dict[str, float | None]:
        graded, correct = self.graded, self._correct.total()
        return {
            "rows": self.rows,
            "correct": correct,
            "accuracy": correct / graded if graded else None,
            "standard_error": self._standard_error(),
            "reward": self._reward / graded if graded else None,
            "graded": graded,
            "ungraded": self.ungraded,
            "failures": self.failures,
        }

    def _standard_error(self) -> float | None:
        """Clustered by row id, since several responses to one prompt are not independent."""
        prompts, graded = len(self._graded), self.graded
        if prompts < 2:
            return None
        accuracy = self._correct.total() / graded
        squares = sum((self._correct[key] - accuracy * n) ** 2 for key, n in self._graded.items())
        return math.sqrt(squares * prompts / (prompts - 1)) / graded
