"""The engine's speed on a CPU, beside another sampler and the floor, and how it grows.

    python -m benchmarks.rollout groups spread --prompts gsm8k.jsonl [--sampler module:function]
    python -m benchmarks.rollout growth long

groups   4 prompts x 8 samples x 64 tokens
spread   64 prompts, with lengths spread evenly from 16 to 256, and 32 at a time
growth   time and memory at ten times the length and at ten times the batch
long     the same for one response of 1,600 and of 16,000 tokens, at a whole block a round

All decode in fp32, in blocks of 4 at temperature 1, and ignore stop tokens. All but long reveal
one token a round. growth and long use a small model with random weights. The floor is the FLOPs
that the work needs over the rate of a large matrix product, measured between the runs.

Another sampler is called as `function(model, tokenizer, prompts, lengths, block_size, active)`,
with a stock transformers model and lists of token ids. It returns each response's token ids.
"""

from __future__ import annotations

import argparse
import copy
import json
import pkgutil
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from benchmarks import measure
from benchmarks.shapes import random_policy, random_prompts
from lit_difrl import draws
from lit_difrl.errors import UserError
from lit_difrl.policy import Policy, PolicyConfig, load_policy
from lit_difrl.policy.allocator import reuse_freed_memory
from lit_difrl.sampling import Decoding, Engine, EngineConfig, Request
from lit_difrl.types import Trajectory

Sampler = Callable[[Any, Any, list[list[int]], list[int], int, int], list[list[int]]]


@dataclass(frozen=True)
class Workload:
    prompts: list[list[int]]
    lengths: list[int]
    active: int

    def sample(
        self, policy: Policy, cuda_graphs: bool = True, steps_per_block: int | None = None
    ) -> list[Trajectory]:
        requests = [
            Request(prompt, draws.key(number), length)
            for number, (prompt, length) in enumerate(zip(self.prompts, self.lengths, strict=True))
        ]
        engine = Engine(policy, EngineConfig(max_active=self.active, cuda_graphs=cuda_graphs))
        decoding = Decoding(max(self.lengths), 1.0, "static", steps_per_block=steps_per_block)
        trajectories = engine.generate(requests, decoding)
        self.check([t.token_ids[: t.length] for t in trajectories])
        return trajectories

    def sample_with(self, sampler: Sampler, model: Any, policy: Policy) -> None:
        work = (self.prompts, self.lengths, policy.block_size, self.active)
        self.check(sampler(model, policy.tokenizer, *work))

    def check(self, responses: list[list[int]]) -> None:
        if [len(response) for response in responses] != self.lengths:
            raise UserError("a sampler did not return responses of the lengths asked for")

    def flops(self, policy: Policy) -> float:
        """Each distinct prompt once, each block once a round, and once more if another follows.

        A round reveals one token, and the head runs at masked positions only.
        """
        size = policy.block_size
        ends = [np.arange(size, len(p) + 1, size) for p in set(map(tuple, self.prompts))]
        head_rows = 0
        for prompt, length in zip(self.prompts, self.lengths, strict=True):
            own = np.arange(len(prompt) // size * size, len(prompt) + length, size) + size
            masks = np.minimum(own - len(prompt), size)
            ends += [own.repeat(masks), own[:-1]]
            head_rows += int((masks * (masks + 1) // 2).sum())
        seen = np.concatenate(ends)
        return measure.forward_flops(policy.model, size * len(seen), head_rows, size * seen.sum())


def groups(prompts: list[list[int]]) -> Workload:
    return Workload([prompt for prompt in prompts[:4] for _ in range(8)], [64] * 32, 32)


def spread(prompts: list[list[int]]) -> Workload:
    lengths = np.linspace(16, 256, 64).round().astype(int).tolist()
    random.Random(0).shuffle(lengths)
    return Workload(prompts, lengths, 32)


COMPARED = {"groups": groups, "spread": spread}
GROWING = {"growth": [(8, 64), (8, 640), (80, 64)], "long": [(1, 1600), (1, 16_000)]}


def read_questions(path: str, count: int = 64) -> list[str]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            questions = [json.loads(line)["question"] for line in islice(file, count)]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot read a `question` from each line of {path}: {error}") from None
    if len(questions) < count:
        raise UserError(f"{path} has {len(questions)} rows, and the benchmark needs {count}")
    return questions


def compare(name: str, work: Workload, policy: Policy, other: Sampler | None, repeats: int) -> None:
    runs: dict[str, Callable[[Workload], object]] = {"engine": lambda w: w.sample(policy)}
    if other:
        stock = copy.deepcopy(policy.model)
        stock.set_attn_implementation("sdpa")
        runs["other"] = lambda w: w.sample_with(other, stock, policy)
    for run in runs.values():
        run(Workload([work.prompts[0][:8]], [4], 1))
    rates: list[float] = []
    works: dict[str, measure.Work] = {key: partial(run, work) for key, run in runs.items()}
    works["matmul rate"] = lambda: rates.append(measure.matmul_rate())
    times = measure.medians(works, repeats)

    ours, rate, tokens = times["engine"], statistics.median(rates), sum(work.lengths)
    floor = work.flops(policy) / rate
    print(f"{name}: {len(work.prompts)} responses, {tokens} tokens, median of {repeats}")
    print(f"  engine {ours:8.2f} s  {tokens / ours:.0f} tokens/s")
    print(
        f"  floor  {floor:8.2f} s  at {rate / 1e9:.0f} GFLOP/s; engine / floor {ours / floor:.2f}"
    )
    if other:
        print(f"  other  {times['other']:8.2f} s  other / engine {times['other'] / ours:.2f}")


def grow(name: str, repeats: int) -> None:
    policy = random_policy("small")
    Workload(random_prompts(policy, 4, 8), [8] * 4, 4).sample(policy)
    print(f"{name}: prompts of 64 to 67 tokens, median of {repeats}")
    for batch, length in GROWING[name]:
        work = Workload(random_prompts(policy, batch, 64), [length] * batch, batch)
        sample = partial(work.sample, policy, steps_per_block=1 if name == "long" else None)
        runs = [measure.seconds_and_memory(sample) for _ in range(repeats)]
        taken, peak = np.median(runs, axis=0)
        print(
            f"  {batch:3} x {length:6} tokens {taken:8.2f} s  "
            f"{taken / batch / length * 1e3:6.2f} ms a token  {peak / 1e6:6.0f} MB",
            flush=True,
        )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("works", nargs="+", choices=[*COMPARED, *GROWING])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", help="JSON Lines with a `question` in each of 64 rows")
    parser.add_argument("--sampler", metavar="MODULE:FUNCTION", help="another sampler to time")
    parser.add_argument("--repeats", type=measure.positive, default=3)
    args = parser.parse_args(argv)
    compared = [name for name in args.works if name in COMPARED]
    if compared and not args.prompts:
        parser.error(f"{compared[0]} needs --prompts, such as GSM8K's test.jsonl")
    try:
        other = pkgutil.resolve_name(args.sampler) if args.sampler else None
    except (ImportError, AttributeError, ValueError) as error:
        parser.error(f"cannot import --sampler {args.sampler}: {error}")

    reuse_freed_memory()
    print(measure.hardware())
    try:
        if compared:
            questions = read_questions(args.prompts)
            policy = load_policy(PolicyConfig(args.model, block_size=4, shift=False))
            policy.stop_ids = ()
            encode = partial(
                policy.tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False
            )
            prompts = [encode([{"role": "user", "content": text}]) for text in questions]
        for name in args.works:
            if name in COMPARED:
                compare(name, COMPARED[name](prompts), policy, other, args.repeats)
            else:
                grow(name, args.repeats)
    except UserError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
