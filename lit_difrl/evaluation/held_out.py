"""An offline objective's loss and perplexity bound on an evaluation set."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from lit_difrl.objectives.preference import bound_example, lower_bound
from lit_difrl.training.rollout import Job, reference
from lit_difrl.types import Sample

if TYPE_CHECKING:
    from lit_difrl.data.datamodule import EvalSet
    from lit_difrl.module import DiffusionRL

_REPORTED = ("loss", "preference_accuracy", "margin")


def measure(module: DiffusionRL, eval_set: EvalSet) -> dict[str, float]:
    """Empty if the set has no references. The masks are the same every time. A collective."""
    step, objective = module.begin_step(0), module.objective
    jobs = [
        Job(row, slot, origin=origin)
        for slot, row in enumerate(eval_set.rows)
        for origin in objective.origins(row, step.chance(slot))
    ]

    def encode(own: list[Job]) -> list[Sample]:
        return [reference(module.policy, job, module.data.max_prompt_tokens) for job in own]

    samples = module.ranks.map(encode, jobs)
    module.updater.assess(objective, samples, step)

    wanted = [s for s in samples if not s.dropped and s.origin != "rejected"]
    examples = [bound_example(sample, step) for sample in module.ranks.share(wanted)]
    for example, logprobs in zip(examples, step.logprobs(examples), strict=True):
        step.log("bound", lower_bound(example, logprobs), example.sample.trajectory.length)

    means = step.means()
    found = {name: means[f"train/{name}"] for name in _REPORTED if f"train/{name}" in means}
    if "bound" in means:
        found["perplexity"] = math.exp(min(-means["bound"], 700))
    if overlong := sum(sample.dropped for sample in samples):
        found["overlong"] = overlong
    return found
