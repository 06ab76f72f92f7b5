"""Scores the policy on every evaluation set under every decoding."""

from lit_difrl.evaluation.result import EvaluationResult, SetScore
from lit_difrl.evaluation.scoring import EvaluationOptions, Evaluator

__all__ = ["EvaluationOptions", "EvaluationResult", "Evaluator", "SetScore"]
