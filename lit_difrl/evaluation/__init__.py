"""Scores the policy on every evaluation set under every decoding."""

from lit_difrl.evaluation.result import EvaluationResult, SetScore
from lit_difrl.evaluation.scoring import EvaluationOptions, evaluate

__all__ = ["EvaluationOptions", "EvaluationResult", "SetScore", "evaluate"]
