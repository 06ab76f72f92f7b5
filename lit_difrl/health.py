"""What a step's samples say about the policy: early signs of a collapse, or nothing to learn."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, pstdev

from lit_difrl.display.numbers import count
from lit_difrl.errors import UserError
from lit_difrl.sampling import Decoding
from lit_difrl.types import Sample, Trajectory

NGRAM = 4


class IdleSteps:
    """Fails a run that has never made an update. Once it has, any number of steps may be idle."""

    def __init__(self) -> None:
        self.causes: list[str] | None = []
        """Why each of the run's steps made no update. None once one has."""

    def add(self, samples: Sequence[Sample], metrics: Mapping[str, float], limit: int) -> None:
        if self.causes is None or metrics.get("train/grad_norm_max"):
            self.causes = None
            return
        self.causes = [*self.causes, _why_idle(samples, metrics)]
        if len(self.causes) >= limit:
            self.require_update(", or raise model.update.max_idle_steps to wait longer")

    def require_update(self, advice: str = "") -> None:
        if self.causes:
            counts = Counter(self.causes).most_common()
            causes = " ".join(f"In {count(n, 'step')}, {cause}." for cause, n in counts)
            raise UserError(
                f"The run has made no update, so the model is as it began. {causes} Fix that and "
                f"start a new run{advice}."
            )


def _why_idle(samples: Sequence[Sample], metrics: Mapping[str, float]) -> str:
    kept = [sample for sample in samples if not sample.dropped]
    if samples and metrics["rollout/overlong"] == len(samples):
        return (
            "every prompt was dropped as too long: for data.max_prompt_tokens, or for the model's "
            "context with its response"
        )
    if samples and not kept:
        return "a callback dropped every sample that was not too long"
    if metrics["train/updates"]:
        return "the gradient was exactly 0, as when model.objective has only weights of 0"
    if metrics["train/skipped_updates"]:
        return "the loss or gradient was not finite"
    if kept and all(sample.grade.failure for sample in kept):
        return f"a grader failed on every response, as with {kept[0].grade.failure!r:.200}"
    truncated = " (every response was cut off at model.rollout.max_new_tokens)"
    hint = truncated if metrics.get("rollout/truncated") == 1 else ""
    if metrics.get("train/groups_dropped") == 1:
        return (
            "every group was filtered out, since its rewards were all equal or missing, or its "
            f"accuracy was outside model.objective.accuracy_band{hint}"
        )
    if metrics.get("train/imitated_share") == 0:
        return f"no response was correct and finished, so none could be imitated{hint}"
    return f"model.objective found no token to train on{hint}"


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
