"""What an evaluation hands to callbacks. It is the same on every rank."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from lit_difrl.runs.samples import Line, sample_record
from lit_difrl.types import Sample

Mode = Literal["max", "min"]
Model = Literal["policy", "reference"]


@dataclass(frozen=True)
class SetScore:
    """One set under one decoding."""

    set: str
    decoding: str
    settings: dict[str, Any]
    """The decoding's fields as they were used, with the model's and the set's own filled in."""
    model: Model
    summary: dict[str, float]
    """`accuracy`, `tokens_per_round` and so on. A figure that has no value is left out."""
    samples: list[Sample] = field(repr=False)
    """Those of all ranks, in the set's order."""


@dataclass(frozen=True)
class EvaluationResult:
    """Every set under every decoding, at one step."""

    step: int
    metrics: dict[str, float]
    """Under the names that they are logged by."""
    scores: list[SetScore]
    stage: str | None = None
    """In continual training, the stage that the step belongs to."""
    monitored: tuple[str, float, Mode] | None = None
    """The name, value and direction of the metric that picks `best/`, if it has a value."""


def saved_scores(result: EvaluationResult) -> list[dict[str, Any]]:
    """The policy's scores with their settings, as best.json and results.json hold them."""
    return [
        {"set": s.set, "decoding": s.decoding, **s.summary, "settings": s.settings}
        for s in result.scores
        if s.model == "policy"
    ]


def score_records(scores: Iterable[SetScore], tokenizer: Any) -> Iterator[Line]:
    """A line for each sample, with the decoding that gave it."""
    for score in scores:
        shared = {"set": score.set, "decoding": score.decoding, "model": score.model}
        for sample in score.samples:
            yield shared | sample_record(sample, tokenizer) | {"settings": score.settings}
