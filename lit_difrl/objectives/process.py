"""Process rewards: a judge's verdict on each prefix of a response."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from lit_difrl.bounds import Count, Divisor, Limit
from lit_difrl.errors import UserError, require
from lit_difrl.objectives.advantages import Values, group_advantages, on_last_round
from lit_difrl.objectives.groups import Episode
from lit_difrl.objectives.judge import Case, ModelJudge, read_vote
from lit_difrl.training.step import Step
from lit_difrl.types import Configurable, Row


@dataclass(frozen=True)
class _Cut:
    episode: Episode
    length: int


class ProcessReward(Configurable):
    """Cuts each response at regular lengths, and has a judge vote on the prefix up to each cut.

    Args:
        model: A Hugging Face causal model to judge with, by Hub id or folder.
        function: Or the path of your own `function(row, prefix)`, which votes +1 or -1.
        every: The tokens between cuts.
        votes: Votes on each prefix. Unless all agree, the response's own verdict stands in.
        max_new_tokens: The longest verdict of `model`.
        temperature: The temperature of `model`.
        batch_size: The verdicts that `model` writes at once.
        chat_options: Arguments of `model`'s chat template. null: `enable_thinking: false`.
        offload: Keep `model` on the CPU between uses.
    """

    def __init__(
        self,
        model: str | None = None,
        function: Callable[[Row, str], float] | None = None,
        every: Limit = 200,
        votes: Count = 3,
        max_new_tokens: Count = 512,
        temperature: Divisor = 0.7,
        batch_size: Limit = 32,
        chat_options: dict[str, Any] | None = None,
        offload: bool = False,
    ) -> None:
        require(
            "ProcessReward",
            ((model is None) != (function is None), "give either a model or a function"),
        )
        self.function, self.every, self.votes = function, every, votes
        self.judge = None
        if model is not None:
            options = {"enable_thinking": False} if chat_options is None else chat_options
            self.judge = ModelJudge(
                model, max_new_tokens, temperature, batch_size, options, offload
            )

    def load(self, dtype: torch.dtype) -> None:
        if self.judge:
            self.judge.load(dtype)

    def token_rewards(self, groups: list[list[Episode]], step: Step) -> dict[int, Values]:
        """A reward for each token of each response, by its sample's id. All ranks must call it."""
        cuts = [
            _Cut(episode, length)
            for group in groups
            for episode in group
            for length in range(self.every, episode.sample.trajectory.length, self.every)
        ]
        rivals: dict[tuple[int, int], list[tuple[_Cut, float]]] = {}
        for cut, votes in zip(cuts, step.ranks.map(partial(self._vote, step), cuts), strict=True):
            agreed = set(votes) in ({1}, {-1})
            score = votes[0] if agreed else (1 if cut.episode.correct else -1)
            rivals.setdefault((cut.episode.sample.slot, cut.length), []).append((cut, score))
            step.log("train/judge_agreement", float(agreed))
            step.log("train/process_reward", score)

        rewards: dict[int, Values] = {}
        for scored in rivals.values():
            advantages = group_advantages([score for _, score in scored], standardize=True)
            for (cut, _), advantage in zip(scored, advantages, strict=True):
                sample = cut.episode.sample
                rounds = sample.trajectory.rounds[: sample.trajectory.length]
                total = rewards.setdefault(id(sample), np.zeros(len(rounds)))
                total += on_last_round(rounds, cut.length, advantage)
        return rewards

    def _vote(self, step: Step, cuts: list[_Cut]) -> list[list[int]]:
        cases = []
        for cut in cuts:
            sample = cut.episode.sample
            prefix = step.policy.tokenizer.decode(sample.trajectory.token_ids[: cut.length])
            for vote in range(self.votes):
                key = step.key(sample.slot, sample.index, cut.length, vote, "judge")
                cases.append(Case(sample.row, prefix, key))
        if self.judge:
            votes = [read_vote(reply) for reply in self.judge.replies(cases, step.backend.device)]
        else:
            votes = [self._ask_function(case) for case in cases]
        return [votes[start : start + self.votes] for start in range(0, len(votes), self.votes)]

    def _ask_function(self, case: Case) -> int:
        assert self.function is not None
        vote = self.function(case.row, case.prefix)
        if vote not in (1, -1):
            raise UserError(f"ProcessReward: the function must return +1 or -1, not {vote!r}")
        return int(vote)
