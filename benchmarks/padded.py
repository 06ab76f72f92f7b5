"""The padded update, which is how the published trainers work: the baseline for ours.

Each round of a response is one row: the prompt, the clean response and a masked copy of it, both
padded to the batch's longest. Rows run through transformers' own attention under a dense mask and
give whole logits, and the teacher reads the whole row too. Prompts are equal, whole blocks.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_difrl.objectives import Example
from lit_difrl.policy import Policy
from lit_difrl.policy.vocabulary import EXCLUDED


class PaddedUpdate:
    """Accumulates the gradient of the same loss as ours in `model`, and returns that loss."""

    def __init__(self, policy: Policy) -> None:
        self.model = copy.deepcopy(policy.model)
        self.model.config._attn_implementation = "sdpa"
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)
        self.size, self.mask_id = policy.block_size, policy.mask_id

    def distill(self, examples: list[Example]) -> float:
        total = 0.0
        for inputs, scored, clean in self._rounds(examples):
            with torch.no_grad():
                teacher = self.teacher(inputs["input_ids"], use_cache=False).logits
            log_p = self._logprobs(teacher.roll(1, 1)[:, clean][scored])
            log_q = self._logprobs(self._logits(inputs, scored))
            weights = (scored / scored.sum(1, keepdim=True))[scored] / len(examples)
            loss = ((log_p.exp() * (log_p - log_q)).sum(-1) * weights).sum()
            loss.backward()
            total += loss.item()
        return total

    def policy_gradient(self, examples: list[Example]) -> float:
        """The old log-probabilities are the sampler's: TraceRL's own pass for them is not run."""
        total, tokens = 0.0, sum(example.size for example in examples)
        advantages = torch.tensor([example.data["advantage"] for example in examples])
        sampled = [torch.tensor(example.sample.trajectory.logprobs) for example in examples]
        old = torch.nn.utils.rnn.pad_sequence(sampled, batch_first=True)
        for inputs, scored, clean in self._rounds(examples):
            targets = inputs["input_ids"][:, clean][scored]
            logprobs = self._logprobs(self._logits(inputs, scored)).gather(1, targets[:, None])
            drift, advantage = logprobs[:, 0] - old[scored], advantages[scored.nonzero()[:, 0]]
            drift = drift.clamp(min=-10)
            ratio = drift.clamp(max=10).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            loss = (0.01 * (torch.expm1(-drift) + drift) - gain).sum() / tokens
            loss.backward()
            total += loss.item()
        return total

    def _logits(self, inputs: dict[str, Any], scored: Tensor) -> Tensor:
        return self.model(**inputs, use_cache=False).logits[:, -scored.shape[1] :][scored]

    def _logprobs(self, logits: Tensor) -> Tensor:
        return logits.index_fill(1, torch.tensor(self.mask_id), EXCLUDED).log_softmax(-1)

    def _rounds(self, examples: list[Example]) -> Iterator[tuple[dict[str, Any], Tensor, slice]]:
        """For each round: a row for every response, what is scored, and the clean columns."""
        trajectories = [example.sample.trajectory for example in examples]
        prompt = len(trajectories[0].prompt_ids)
        longest = max(len(trajectory.token_ids) for trajectory in trajectories)
        end = prompt + longest
        tokens = torch.zeros(len(examples), end, dtype=torch.int64)
        masked, scored = torch.zeros(2, self.size, len(examples), end, dtype=torch.bool)
        for row, (example, trajectory) in enumerate(zip(examples, trajectories, strict=True)):
            ids, states = trajectory.prompt_ids + trajectory.token_ids, example.states
            tokens[row, : len(ids)] = torch.tensor(ids)
            turn = np.arange(len(states.blocks)) - np.searchsorted(states.blocks, states.blocks)
            for flags, values in ((masked, states.masked), (scored, states.scored)):
                flags[:, row].view(self.size, -1, self.size)[turn, states.blocks] = torch.tensor(
                    values
                )

        positions = torch.cat([torch.arange(end), torch.arange(prompt, end)])
        block, noisy = positions // self.size, torch.arange(len(positions)) >= end
        own = (block[:, None] == block) & (noisy[:, None] == noisy)
        mask = own | ((block[:, None] > block) & ~noisy)
        for hidden, wanted in zip(masked, scored, strict=True):
            if wanted.any():
                state = tokens.masked_fill(hidden, self.mask_id)[:, prompt:]
                inputs = {
                    "input_ids": torch.cat([tokens, state], dim=1),
                    "position_ids": positions[None],
                    "attention_mask": mask.expand(len(examples), 1, -1, -1),
                }
                yield inputs, wanted[:, prompt:], slice(prompt, end)
