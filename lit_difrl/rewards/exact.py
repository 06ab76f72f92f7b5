"""The `exact` grader."""

from __future__ import annotations

import unicodedata
from dataclasses import dataclass

from lit_difrl.rewards.answers import (
    boxed_answer,
    final_text,
    gold_answer,
    plain_number,
    stated_answer,
)
from lit_difrl.types import Grade, Response, Row


@dataclass(frozen=True)
class ExactGrader:
    """Right if the response, or the final answer that it marks, is the gold answer."""

    ignore_case: bool = False
    """Accept `paris` for `Paris`."""
    numbers: bool = True
    """Compare plain numbers by value, so that `042` and `42.0` are `42`."""

    def __call__(self, response: Response, row: Row) -> Grade | None:
        if row.answer is None:
            return None
        text = final_text(response, row).strip()
        if self._same(text, row.answer):
            return Grade(1.0, True, text)
        answer = boxed_answer(text) or stated_answer(text) or text
        unadorned = answer.removesuffix(".").strip("*").removesuffix(".")
        correct = any(self._same(each, gold_answer(row.answer)) for each in (answer, unadorned))
        return Grade(float(correct), correct, answer)

    def _same(self, answer: str, gold: str) -> bool:
        if self.numbers and (number := plain_number(gold)) is not None:
            return plain_number(answer) == number
        return self._normal(answer) == self._normal(gold)

    def _normal(self, text: str) -> str:
        text = " ".join(unicodedata.normalize("NFC", text).split())
        return text.casefold() if self.ignore_case else text
