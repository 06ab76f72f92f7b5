"""What a step's samples say about the policy, and the early signs of a collapse."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev

from lit_difrl.sampling import Decoding
from lit_difrl.types import Sample, Trajectory

NGRAM = 4


def is_repetitive(trajectory: Trajectory) -> bool:
    """Whether over half of the response's 4-grams repeat an earlier one."""
    ids = trajectory.token_ids[: trajectory.length]
    grams = list(zip(*(ids[start:] for start in range(NGRAM)), strict=False))
    return len(set(grams)) < len(grams) / 2


def rollout_metrics(samples: Sequence[Sample], decoding: Decoding) -> dict[str, float]:
    overlong = sum(s.trajectory.stop_reason == "overlong_prompt" for s in samples)
    metrics = {
        "overlong": float(overlong),
        "dropped": float(sum(s.dropped for s in samples) - overlong),
    }
    if sampled := [s for s in samples if s.origin == "rollout" and s.trajectory.length]:
        metrics |= response_shape([s.trajectory for s in sampled]) | _rewards(sampled)
        metrics |= {"max_new_tokens": decoding.max_new_tokens, "threshold": decoding.threshold}
    return {f"rollout/{name}": value for name, value in metrics.items()}


def response_shape(responses: list[Trajectory]) -> dict[str, float]:
    tokens = sum(t.length for t in responses)
    shape = {
        "tokens": tokens,
        "length": tokens / len(responses),
        "tokens_per_round": tokens / sum(t.round_count for t in responses),
        "truncated": fmean(t.truncated for t in responses),
        "empty": fmean(not t.text.strip() for t in responses),
        "repetitive": fmean(map(is_repetitive, responses)),
    }
    if counted := [t for t in responses if t.forwards]:  # Older journals hold no counts.
        forwards = sum(t.forwards for t in counted)
        shape["tokens_per_forward"] = sum(t.length for t in counted) / forwards
    return shape


def _rewards(samples: list[Sample]) -> dict[str, float]:
    rewards = [reward for s in samples if (reward := s.reward) is not None]
    metrics = {"grader_failures": float(sum(s.grade.failure is not None for s in samples))}
    if rewards:
        metrics |= {"reward": fmean(rewards), "reward_std": pstdev(rewards)}
    by_domain = defaultdict(list)
    for sample in samples:
        if sample.grade.correct is not None:
            by_domain[sample.row.domain].append(sample.grade.correct)
    if by_domain:
        metrics["accuracy"] = fmean(right for domain in by_domain.values() for right in domain)
    if len(by_domain) > 1:
        metrics |= {f"accuracy/{name}": fmean(domain) for name, domain in by_domain.items()}
    return metrics
