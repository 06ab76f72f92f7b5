"""Graders, and the pool of worker processes that runs them. Nothing here imports torch."""

from lit_difrl.rewards.code_tests import CodeTests, tests_from_record
from lit_difrl.rewards.pool import GraderPool
from lit_difrl.rewards.regrading import grading_record
from lit_difrl.rewards.spec import GraderSpec
from lit_difrl.types import Grade, Response, Row

__all__ = [
    "CodeTests",
    "Grade",
    "GraderPool",
    "GraderSpec",
    "Response",
    "Row",
    "grading_record",
    "tests_from_record",
]
