"""Graders whose verdicts mean something on a random model."""

import os
import time


def as_told(response, row):
    """The row's answer is the verdict."""
    if row.answer == "crash":
        raise RuntimeError("told to crash")
    return None if row.answer == "unknown" else row.answer == "right"


def even_bytes(response, row):
    """Right for about half of all responses."""
    while "HOLD_GRADING" in os.environ:  # so that a job cannot finish before its test kills it
        time.sleep(1)
    return sum(response.text.encode()) % 2 == 0


def only_the_answer(response, row):
    """Right if the response repeats its row's one letter, which a few updates can teach."""
    return set(response.text) == {row.answer}
