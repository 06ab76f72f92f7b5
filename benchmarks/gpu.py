"""Rollout and update on a GPU in bf16, on Qwen3 shapes with random weights.

    python -m benchmarks.gpu                       # 0.6B and 4B
    python -m benchmarks.gpu --shapes tiny --device cpu --batch 4 --length 16

The rollout reveals one token a round, in blocks of 4 at temperature 1, with and without CUDA
graphs. The update is one AdamW step on fp32 weights; for the 4B shape it needs about 90 GB. Each
work first runs once untimed, which compiles it. Graphs are captured in every rollout, as they are
in training, and that is timed.

`latency` is one greedy response at a time from a warm engine, plain and with drafts. Random weights
say nothing of how many drafts are right, so it gives the time of a forward.
"""

from __future__ import annotations

import argparse
from functools import partial

import numpy as np
import torch

from benchmarks import measure
from benchmarks.rollout import Workload
from benchmarks.shapes import SHAPES, random_policy, random_prompts
from benchmarks.update import Update, group
from lit_difrl.errors import UserError
from lit_difrl.objectives import Distill, Objective, PolicyGradient
from lit_difrl.policy import Policy, PolicyConfig
from lit_difrl.policy.config import Drafter
from lit_difrl.policy.flex import FLEX
from lit_difrl.policy.loading import checkpoint_activations
from lit_difrl.policy.memory import release_memory
from lit_difrl.sampling import Decoding, Engine, Request
from lit_difrl.sampling.kernels import KERNEL
from lit_difrl.sampling.runner import CAPTURE, COMPILE
from lit_difrl.training.backend import Backend
from lit_difrl.training.update import UpdateConfig, Updater

PROMPT, SEQUENCES = 128, 8


class MixedUpdate(Update):
    """An update as the recipes make it: bf16 on the policy's device, clipping and AdamW."""

    def __init__(self, policy: Policy, objective: Objective) -> None:
        self.policy, self.objective = policy.train(), objective
        self.backend = Backend(policy.device, torch.bfloat16)
        self.backend.build_optimizer(
            partial(torch.optim.AdamW, lr=1e-6), [{"params": list(policy.parameters())}]
        )
        objective.load(policy, PolicyConfig(policy.source), self.backend.compute_dtype)
        self.updater = Updater(UpdateConfig())


def report(name: str, work: measure.Work, tokens: int, args: argparse.Namespace) -> None:
    first = measure.seconds(work, args.device)
    runs = [measure.seconds_and_memory(work, args.device) for _ in range(args.repeats)]
    taken, peak = np.median(runs, axis=0)
    print(
        f"  {name:26} {taken:7.2f} s  {tokens / taken:8.0f} tokens/s  "
        f"{peak / 1e9:6.2f} GB more  (first run {first:.1f} s)",
        flush=True,
    )


def rollout(shape: str, args: argparse.Namespace) -> None:
    policy = random_policy(shape, args.device, torch.bfloat16)
    prompts = random_prompts(policy, args.batch, PROMPT)
    work = Workload(prompts, [args.length] * args.batch, args.batch)
    print(f"{shape}: {args.batch} responses of {args.length} tokens, prompts of about {PROMPT}")
    for graphs in (True, False) if args.device.type == "cuda" else (False,):
        name = f"rollout, {'CUDA graphs' if graphs else 'eager'}"
        report(name, partial(work.sample, policy, graphs), sum(work.lengths), args)


def latency(shape: str, args: argparse.Namespace) -> None:
    policy = random_policy(shape, args.device, torch.bfloat16, drafter=Drafter(64, tokens=4))
    engine, requests = Engine(policy), [Request(random_prompts(policy, 1, PROMPT)[0], 0)]
    print(f"{shape}: one response of {args.length} tokens")
    for draft in ("none", "lookup", "both"):
        work = partial(engine.generate, requests, Decoding(args.length, 0.0, draft=draft))
        before = engine.forward_tokens
        forwards = work()[0].forwards
        rows = (engine.forward_tokens - before - PROMPT) / (forwards - 1)
        taken = np.median([measure.seconds(work, args.device) for _ in range(args.repeats)])
        each = 1e3 * taken / forwards
        print(f"  draft {draft:20} {each:7.2f} ms a forward of {rows:.1f} rows", flush=True)


def update(shape: str, args: argparse.Namespace) -> None:
    samples = group([args.length] * SEQUENCES)
    print(f"{shape}: an update on {SEQUENCES} responses of {args.length} tokens")
    for kind in (Distill, PolicyGradient):
        policy = random_policy(shape, args.device)
        if shape == "4B":
            checkpoint_activations(policy.model)
        work = partial(MixedUpdate(policy, kind()), samples)
        report(kind.__name__, work, SEQUENCES * args.length, args)
        del policy, work
        release_memory()


WORKS = {"rollout": rollout, "latency": latency, "update": update}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["0.6B", "4B"])
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch", type=measure.positive, default=128)
    parser.add_argument("--length", type=measure.positive, default=512)
    parser.add_argument("--repeats", type=measure.positive, default=3)
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device. To try it here: --shapes tiny --device cpu")
    if args.length % 4:
        parser.error("--length must be a multiple of the block size, 4")
    args.device = torch.device(args.device)

    print(f"{measure.hardware(args.device)}; median of {args.repeats}")
    for shape in args.shapes:
        for name in args.works:
            try:
                WORKS[name](shape, args)
            except (UserError, torch.OutOfMemoryError) as error:
                print(f"  {name} failed: {error}")
            release_memory()
    for path in (KERNEL, COMPILE, CAPTURE, FLEX):
        if path.failed:
            print(f"{path.name} failed, so these figures are a slower path's")


if __name__ == "__main__":
    main()
