"""What an objective may use during a step: draws, passes without gradients, and the log."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lit_difrl import draws
from lit_difrl.policy import Policy
from lit_difrl.training.backend import Backend
from lit_difrl.training.example import Example
from lit_difrl.training.forward import Forward, logprob
from lit_difrl.training.packing import Grid, Packed, pack
from lit_difrl.training.ranks import Ranks
from lit_difrl.training.states import Blocks
from lit_difrl.types import Sample


@dataclass
class Step:
    """One training step."""

    number: int
    """From 1. It is 0 in an evaluation, whose draws are then the same every time."""
    seed: int
    temperature: float
    """The one that the sampler's log-probabilities were taken at."""
    micro_batch_tokens: int
    policy: Policy
    backend: Backend
    ranks: Ranks
    work: Counter[str]
    max_new_tokens: int = field(default=0, kw_only=True)
    """The rollout's, or the first evaluation decoding's. Under full attention, it is the canvas of
    each response that is no longer."""
    moved: bool = field(default=False, kw_only=True)
    """Whether an update of this step has moved the weights."""
    _sums: dict[str, Any] = field(default_factory=dict)
    _counts: dict[str, Any] = field(default_factory=dict)

    def afresh(self) -> Step:
        """The same step, with nothing logged."""
        return replace(self, _sums={}, _counts={})

    def key(self, *parts: int | str) -> int:
        return draws.key(self.seed, self.number, *parts)

    def chance(self, slot: int) -> float:
        """A number between 0 and 1 for the row in that slot."""
        return float(draws.uniform(self.key(slot, "origin")))

    def blocks(self, sample: Sample, length: int | None = None) -> Blocks:
        """The sample on the block grid, from which to draw its states."""
        key = self.key(sample.slot, sample.index, sample.origin, "states")
        return Blocks(sample.trajectory, self._block_size(sample), key, length)

    def _block_size(self, sample: Sample) -> int:
        """To the trainer, full attention is one block that holds the prompt and the canvas."""
        if not self.policy.full_attention:
            return self.policy.block_size
        prompt, longest = len(sample.trajectory.prompt_ids), self.max_new_tokens
        canvas = min(longest, sample.row.max_new_tokens or longest, self.policy.context - prompt)
        return prompt + max(canvas, len(sample.trajectory.token_ids))

    def log(self, name: str, values: Tensor | float, count: Tensor | int | None = None) -> None:
        """Add values to a metric, which is their mean over the step and over ranks.

        With a `count`, `values` is already the sum of so many.
        """
        if isinstance(values, Tensor):
            count = values.numel() if count is None else count
            values = values.detach().float().sum()
        self._sums[name] = self._sums.get(name, 0.0) + values
        self._counts[name] = self._counts.get(name, 0) + (1 if count is None else count)

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """Forget what is logged in the block if it raises, so that a retry is not counted twice."""
        before = dict(self._sums), dict(self._counts)
        try:
            yield
        except Exception:
            self._sums, self._counts = before
            raise

    def means(self) -> dict[str, float]:
        """Every logged metric. All ranks must call this."""
        own = [(name, float(total), int(self._counts[name])) for name, total in self._sums.items()]
        merged: dict[str, tuple[float, int]] = {}
        for name, total, count in self.ranks.concatenate(own):
            before = merged.get(name, (0.0, 0))
            merged[name] = (before[0] + total, before[1] + count)
        return {name: total / count for name, (total, count) in merged.items() if count}

    def micro_batches(
        self, examples: Sequence[Example], model: Policy, in_step: bool, causal: bool = False
    ) -> list[Packed]:
        """The examples, packed. With `in_step`, every rank gets the same number of them."""
        drafter = model.drafter.config if model.drafter and not causal else None
        size = 1 if causal else None if self.policy.full_attention else self.policy.block_size
        grid = Grid(size, causal or model.shift, model.mask_id, drafter)
        batches = pack(examples, grid, self.micro_batch_tokens)
        count = max(self.ranks.gather(len(batches))) if in_step else len(batches)
        return batches + [Packed.idle(grid) for _ in range(count - len(batches))]

    @torch.no_grad()
    def read(
        self,
        examples: Sequence[Example],
        work: Callable[[Forward], Tensor],
        model: Policy | None = None,
        causal: bool = False,
    ) -> list[Tensor]:
        """For each example, `work`'s rows at its scored tokens. All ranks must call this.

        Args:
            examples: This rank's own.
            work: Gives a row for each scored token of a micro-batch.
            model: None: the policy.
            causal: Run the model autoregressively, on the clean tokens alone.
        """
        results: dict[Example, Tensor] = {}
        model = model or self.policy
        for packed in self.micro_batches(examples, model, self.backend.sharded, causal):
            rows = work(Forward.run(model, packed, self.backend)).cpu()
            self.work["forward"] += len(packed.token_ids)
            sizes = [len(read.index) for read in packed.reads]
            for read, values in zip(packed.reads, rows.split(sizes), strict=True):
                if read.example not in results:
                    results[read.example] = rows.new_empty(read.example.size, *rows.shape[1:])
                results[read.example][read.index] = values
        return [results.get(example, torch.zeros(0)) for example in examples]

    def logprobs(
        self, examples: Sequence[Example], model: Policy | None = None, temperature: float = 1.0
    ) -> list[Tensor]:
        """For each example, the log-probabilities of its scored tokens in their states."""

        def work(forward: Forward) -> Tensor:
            return forward.map_logits(lambda logits, ids: logprob(logits, ids, temperature))

        return self.read(examples, work, model)
