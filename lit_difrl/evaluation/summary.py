"""The figures of one set under one decoding, and of a whole evaluation."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_difrl.errors import UserError, nearest
from lit_difrl.evaluation.result import SetScore
from lit_difrl.health import response_shape
from lit_difrl.rewards.tally import Tally
from lit_difrl.runs.journal import Finished
from lit_difrl.types import Sample

if TYPE_CHECKING:
    from lit_difrl.data.datamodule import EvalSet

HELD_OUT = ("loss", "perplexity", "preference_accuracy", "margin")
"""What an offline objective measures on a set's references."""
_OF_BEST_DECODING = ("accuracy", "tokens_per_forward")
"""A set's own figures, each from the decoding that has the most of it."""
_FIGURES = (
    *("accuracy", "reward", "length", "truncated", "empty", "repetitive"),
    *("tokens_per_round", "tokens_per_forward", "tokens_per_second"),
)
"""Those of a set and decoding that can tell a better model from a worse."""


class PassAtK(Metric):
    """The chance that some of k responses to a prompt is right, estimated from n >= k of them.

    This is the unbiased estimator of Chen et al. (2021). A prompt with fewer than k graded
    responses counts with those that it has.
    """

    higher_is_better = True
    full_state_update = False
    chances: Tensor
    prompts: Tensor

    def __init__(self, k: int, sync_on_compute: bool = True) -> None:
        super().__init__(sync_on_compute=sync_on_compute)
        self.k = k
        self.add_state("chances", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("prompts", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, groups: Sequence[Sequence[bool]]) -> None:
        """Each group says which responses to one prompt were right."""
        self.chances += math.fsum(map(self._chance, groups))
        self.prompts += len(groups)

    def compute(self) -> Tensor:
        return self.chances / self.prompts

    def _chance(self, right: Sequence[bool]) -> float:
        k = min(self.k, len(right))
        return 1 - math.comb(len(right) - sum(right), k) / math.comb(len(right), k)


def pass_sizes(samples_per_prompt: int) -> list[int]:
    """The k of each pass@k: the powers of two from 2, and the number of samples itself."""
    powers = {2**n for n in range(samples_per_prompt.bit_length())}
    return sorted((powers | {samples_per_prompt}) - {1})


def summarise(samples: Sequence[Sample], samples_per_prompt: int) -> dict[str, float]:
    tally = _tally(samples)
    summary = {
        "accuracy": tally["accuracy"],
        "standard_error": tally["standard_error"],
        "reward": tally["reward"],
        "samples": len(samples),
        "ungraded": tally["ungraded"],
        "grader_failures": tally["failures"],
        "overlong": sum(s.trajectory.stop_reason == "overlong_prompt" for s in samples),
    }
    domains, prompts = defaultdict(list), defaultdict(list)
    for sample in samples:
        if sample.grade.correct is not None:
            domains[sample.row.domain].append(sample)
            prompts[sample.slot].append(sample.grade.correct)
    if len(domains) > 1:
        for domain, own in domains.items():
            figures = _tally(own)
            summary |= {f"{key}/{domain}": figures[key] for key in ("accuracy", "standard_error")}
    if prompts and samples_per_prompt > 1:
        summary[f"avg@{samples_per_prompt}"] = fmean(map(fmean, prompts.values()))
        for k in pass_sizes(samples_per_prompt):
            metric = PassAtK(k, sync_on_compute=False)  # Every rank holds all the samples.
            metric.update(list(prompts.values()))
            summary[f"pass@{k}"] = metric.compute().item()
    if responses := [s.trajectory for s in samples if s.trajectory.length]:
        summary |= response_shape(responses)
    return {name: value for name, value in summary.items() if value is not None}


def sampling_speed(own: Sequence[Finished], stream: Sequence[Finished]) -> dict[str, float]:
    """One set's part of a decoding's time. The sets share its batches, so it goes by rounds."""
    clocks = [response.clock for response in stream if response.clock is not None]
    rounds, all_rounds = (sum(r.trajectory.round_count for r in part) for part in (own, stream))
    if len(clocks) < len(stream) or not rounds:
        return {}
    seconds = max(clocks) * rounds / all_rounds
    tokens = sum(response.trajectory.length for response in own)
    return {"seconds": seconds, "tokens_per_second": tokens / seconds}


def named_metrics(
    scores: Sequence[SetScore], held_out: Mapping[str, Mapping[str, float]]
) -> dict[str, float]:
    """The policy's figures by set and decoding, each set's own, and their means over the sets."""
    metrics: dict[str, float] = {}
    by_set = defaultdict(dict, {name: dict(figures) for name, figures in held_out.items()})
    for score in scores:
        if score.model == "policy":
            prefix = f"eval/{score.set}/{score.decoding}"
            metrics |= {f"{prefix}/{name}": float(value) for name, value in score.summary.items()}
            own = by_set[score.set]
            for figure in _OF_BEST_DECODING:
                if figure in score.summary:
                    own[figure] = max(own.get(figure, 0.0), score.summary[figure])
    for name, figures in by_set.items():
        metrics |= {f"eval/{name}/{figure}": value for figure, value in figures.items()}
    for figure in (*_OF_BEST_DECODING, *HELD_OUT):
        if values := [figures[figure] for figures in by_set.values() if figure in figures]:
            metrics[f"eval/{figure}"] = fmean(values)
    return metrics


def check_monitor(
    monitor: str, sets: Sequence[EvalSet], decodings: Collection[str], offline: bool, owner: str
) -> None:
    """Refuse a name that no evaluation of these sets can give, before any training is lost."""
    overall = [*_OF_BEST_DECODING, *(HELD_OUT if offline else ())]
    names = [f"eval/{figure}" for figure in overall] if sets else []
    for eval_set in sets:
        count = eval_set.samples_per_prompt
        figures = [*_FIGURES, *(f"pass@{k}" for k in pass_sizes(count))]
        figures += [f"avg@{count}"] if count > 1 else []
        if "/accuracy/" in monitor:
            domains = {row.domain for row in eval_set.rows}
            figures += [f"accuracy/{domain}" for domain in domains if len(domains) > 1]
        names += [f"eval/{eval_set.name}/{figure}" for figure in overall]
        names += [f"eval/{eval_set.name}/{d}/{figure}" for d in decodings for figure in figures]
    if monitor not in names:
        advice = f"The nearest are {nearest(monitor, names)}" if names else "data.eval is empty"
        raise UserError(f"{owner}: no evaluation gives {monitor!r}. {advice}")


def _tally(samples: Sequence[Sample]) -> dict[str, float | None]:
    tally = Tally()
    for sample in samples:
        tally.add(str(sample.slot), sample.grade)
    return tally.summary()
