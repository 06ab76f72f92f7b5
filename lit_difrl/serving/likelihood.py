"""A continuation's log-likelihood: exact if the model is autoregressive, else its lower bound."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from lit_difrl import draws
from lit_difrl.objectives.preference import lower_bound
from lit_difrl.policy import Policy, inspect_model
from lit_difrl.policy.hub import quiet
from lit_difrl.training.backend import Backend
from lit_difrl.training.example import Example
from lit_difrl.training.forward import Forward, logprob
from lit_difrl.training.ranks import Ranks
from lit_difrl.training.states import Blocks
from lit_difrl.training.step import Step
from lit_difrl.types import Row, Sample, Trajectory

TokenPair = tuple[list[int], list[int]]
"""The tokens of a context and of its continuation."""


@torch.no_grad()
def with_own_vocabulary(policy: Policy, revision: str | None) -> Policy:
    """An autoregressive model whose softmax is over its checkpoint's rows, spare ones included.

    Loading may have taken one for the mask token. Its weights are put back in `policy` too, which
    never samples it.
    """
    if not (policy.autoregressive and policy.is_causal()):
        return policy
    config = (
        policy.model.config if policy.drafter else inspect_model(policy.source, revision).config
    )
    rows = config.vocab_size
    if policy.mask_id < rows and not policy.drafter:  # which leaves its model's weights alone
        with quiet():
            source = AutoModelForCausalLM.from_pretrained(
                policy.source, revision=revision, dtype=policy.dtype, trust_remote_code=False
            )
        policy.head.weight[policy.mask_id] = source.get_output_embeddings().weight[policy.mask_id]
    whole = copy.copy(policy)
    whole.mask_id = rows
    return whole


def log_likelihoods(
    policy: Policy,
    pairs: Sequence[TokenPair],
    count: int,
    seed: int,
    micro_batch_tokens: int,
    greedy: bool = True,
) -> list[tuple[float, bool]]:
    """For each pair, the mean of `count` draws of the bound, and whether greedy decoding from the
    left gives the continuation. In blocks of one, a single draw is the exact value.

    Without `greedy` the second means nothing. Under full attention, it takes a forward a token.
    """
    count = 1 if policy.block_size == 1 and not policy.full_attention else count
    groups = [_examples(policy, pair, count, seed, greedy) for pair in pairs]
    examples = list(dict.fromkeys(x for bounds, ordered in groups for x in (*bounds, ordered)))
    backend = Backend(policy.device, policy.dtype)
    step = Step(0, seed, 1.0, micro_batch_tokens, policy, backend, Ranks(), Counter())
    rows = dict(zip(examples, step.read(examples, _read, causal=policy.is_causal()), strict=True))
    return [
        (
            sum(lower_bound(x, rows[x][:, 0]) for x in bounds) / count,
            bool(rows[ordered][:, 1].all()),
        )
        for bounds, ordered in groups
    ]


def _examples(
    policy: Policy, pair: TokenPair, count: int, seed: int, greedy: bool
) -> tuple[list[Example], Example]:
    """The bound's draws, and the states of decoding from the left. They share one clean copy."""
    context, continuation = pair
    size = len(context + continuation) if policy.full_attention else policy.block_size
    filled = continuation + [policy.mask_id] * (-(len(context) + len(continuation)) % size)
    trajectory = Trajectory(context, filled, [], [], len(continuation), "length")
    sample = Sample(Row("", []), 0, 0, trajectory)
    key, bounds = draws.key(seed, str(pair)), []  # so that no other request changes the result
    for draw in range(count):
        states, scale = Blocks(trajectory, size, draws.key(key, draw)).bound()
        bounds.append(Example(sample, states, {"scale": torch.from_numpy(scale)}))
    if size == 1 or not greedy:
        return bounds, bounds[0]
    in_order = replace(trajectory, rounds=list(range(len(filled))))
    return bounds, Example(sample, Blocks(in_order, size, key).rounds(once=True))


def _read(forward: Forward) -> Tensor:
    """[N, 2]: each scored token's log-probability, and whether it is the likeliest."""
    return forward.map_logits(
        lambda logits, ids: torch.stack([logprob(logits, ids), logits.argmax(-1) == ids], dim=1)
    )
