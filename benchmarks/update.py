"""The update's speed and memory.

python -m benchmarks.update distill policy-gradient    # against the padded update
python -m benchmarks.update shared-prompt              # a group that shares its prompt, or not
python -m benchmarks.update vocabulary growth          # memory and scaling, on a small body
"""

from __future__ import annotations

import argparse
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from benchmarks.measure import hardware, medians, peak_memory, seconds_and_memory
from benchmarks.padded import PaddedUpdate
from benchmarks.shapes import random_policy
from lit_difrl.objectives import Distill, Objective, PolicyGradient, Step
from lit_difrl.policy import Policy, PolicyConfig, load_policy
from lit_difrl.policy.allocator import reuse_freed_memory
from lit_difrl.training.backend import Backend
from lit_difrl.training.ranks import Ranks
from lit_difrl.training.update import UpdateConfig, Updater
from lit_difrl.types import Grade, Row, Sample, Trajectory, UpdateResult

PROMPT, RESPONSES, BLOCK = 64, (32, 64, 128, 256), 4


class Update:
    """One whole update of ours, the teacher's pass included, with a learning rate of 0."""

    def __init__(self, policy: Policy, objective: Objective) -> None:
        self.policy, self.objective = policy.train(), objective
        self.backend = Backend(policy.device)
        self.backend.build_optimizer(
            partial(torch.optim.SGD, lr=0.0), [{"params": list(policy.parameters())}]
        )
        objective.load(policy, PolicyConfig(policy.source), torch.float32)
        self.updater = Updater(UpdateConfig(max_grad_norm=None))

    def step(self) -> Step:
        budget = self.updater.config.micro_batch_tokens
        return Step(1, 0, 1.0, budget, self.policy, self.backend, Ranks(), Counter())

    def __call__(self, samples: list[Sample]) -> UpdateResult:
        (result,) = self.updater.train(self.objective, samples, self.step())
        return result


def group(lengths: Sequence[int], one_prompt: bool = False) -> list[Sample]:
    """Random responses, revealed a token a round, every other one correct."""
    random, samples = np.random.default_rng(0), []
    prompts = random.integers(3, 256, (len(lengths), PROMPT)).tolist()
    for index, length in enumerate(lengths):
        blocks = np.arange(length).reshape(-1, BLOCK)
        trajectory = Trajectory(
            prompts[0 if one_prompt else index],
            random.integers(3, 256, length).tolist(),
            random.permuted(blocks, axis=1).ravel().tolist(),
            [-10.0] * length,
            length,
            "stop_token",
        )
        grade = Grade(index % 2, index % 2 == 1)
        samples.append(Sample(Row(str(index), []), 0, index, trajectory, grade))
    return samples


def against_padded(name: str, objective: Objective, model: str, repeats: int) -> None:
    ours, samples = Update(load_policy(PolicyConfig(model)), objective), group(RESPONSES)
    padded, examples = PaddedUpdate(ours.policy), objective.prepare(samples, ours.step())
    found = {}

    def run_ours() -> None:
        result = ours(samples)
        found["ours"] = result.loss, result.grad_norm

    def run_padded() -> None:
        loss = getattr(padded, name)(examples)
        gradients = [parameter.grad for parameter in padded.model.parameters()]
        found["padded"] = loss, float(torch.nn.utils.get_total_norm(gradients))
        padded.model.zero_grad()

    times = medians({"padded": run_padded, "ours": run_ours}, repeats)
    if not all(map(partial(math.isclose, rel_tol=1e-3), found["ours"], found["padded"])):
        raise SystemExit(f"{name}: the losses or gradient norms differ: {found}")
    ratio = times["padded"] / times["ours"]
    print(f"{name}: padded {times['padded']:.1f} s, ours {times['ours']:.1f} s, {ratio:.2f}x")


def shared_prompt(model: str, repeats: int) -> None:
    update = Update(load_policy(PolicyConfig(model)), PolicyGradient())
    cases = {"shared": group([8] * 8, one_prompt=True), "distinct": group([8] * 8)}
    times = medians({name: partial(update, samples) for name, samples in cases.items()}, repeats)
    print(f"8 responses of 8: {times['shared']:.1f} s on one prompt, {times['distinct']:.1f} on 8")


def vocabulary(model: str, repeats: int) -> None:
    # `coupled` scores each token of a response exactly once.
    update = Update(random_policy("small", vocab_size=151_936), Distill(states="coupled"))
    update(group([16]))
    for tokens in (1024, 8192):
        work = partial(update, group([256] * (tokens // 256)))
        peak = np.median([peak_memory(work) for _ in range(repeats)])
        print(f"vocabulary of 151,936, {tokens} scored tokens: peak {peak / 1e9:.2f} GB")


def growth(model: str, repeats: int) -> None:
    update = Update(random_policy("small"), Distill())
    update(group([16]))
    for count, length in ((4, 160), (40, 160), (4, 1600), (1, 16_000)):
        name, work = f"{count} responses of {length}", partial(update, group([length] * count))
        taken, peak = np.median([seconds_and_memory(work) for _ in range(repeats)], axis=0)
        print(f"{name}: {taken:.2f} s, peak {peak / 1e9:.2f} GB")


WORK: dict[str, Callable[[str, int], None]] = {
    "distill": partial(against_padded, "distill", Distill()),
    "policy-gradient": partial(against_padded, "policy_gradient", PolicyGradient()),
    "shared-prompt": shared_prompt,
    "vocabulary": vocabulary,
    "growth": growth,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", nargs="+", choices=WORK)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    reuse_freed_memory()
    print(hardware())
    for name in arguments.work:
        WORK[name](arguments.model, arguments.repeats)


if __name__ == "__main__":
    main()
