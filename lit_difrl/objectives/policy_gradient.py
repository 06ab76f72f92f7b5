"""Clipped policy gradient on the states that the sampler went through (TraceRL)."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lit_difrl.bounds import Limit, Margin, Share, SignedWeight, Weight
from lit_difrl.errors import require
from lit_difrl.objectives.advantages import group_advantages, on_last_round, returns_and_advantages
from lit_difrl.objectives.groups import Episode, Truncation, episodes_by_prompt, in_band
from lit_difrl.objectives.process import ProcessReward
from lit_difrl.objectives.ratios import clipped_gain, sampled_kl, temperature_check
from lit_difrl.objectives.value import ValueModel
from lit_difrl.policy import Policy, PolicyConfig
from lit_difrl.training.example import Example
from lit_difrl.training.forward import Forward
from lit_difrl.training.frozen import Frozen
from lit_difrl.training.head import Tokens
from lit_difrl.training.objective import Mean, Objective, Setting
from lit_difrl.training.states import StateKind, States, state_checks
from lit_difrl.training.step import Step
from lit_difrl.types import Sample


class PolicyGradient(Objective):
    """Raise the probability of responses that earn more than others to the same prompt.

    Args:
        states: `all` scores each token in the state that it was revealed from. `one` takes one
            such state a block. `random` and `coupled` mask the finished response afresh.
        shrink: With `all`, merge this many consecutive rounds.
        mask_rate: The range that `random` and `coupled` draw each block's masking rate from.
        clip_low: The ratio is clipped below at 1 - clip_low.
        clip_high: The ratio is clipped above at 1 + clip_high.
        kl_weight: Multiplies the KL penalty.
        kl_anchor: Stay near the `old` policy, which sampled the step, or a frozen `reference`.
        reference: The reference model. null: the starting model.
        refresh_every: Make the reference a copy of the policy after every so many steps.
        old_logprobs: Take the old policy's from the `sampler`, or `recompute` them. They are
            always recomputed for states that the sampler did not go through.
        standardize: Divide advantages by their group's standard deviation. A value model then
            learns from those, and otherwise from the rewards themselves.
        accuracy_band: Drop groups whose accuracy is outside [low, high].
        truncated: A response cut off by the length limit counts as `wrong`, or is left out
            (`drop`), or `keep`s its grade.
        speed_reward: Added to a correct response's reward in proportion to its tokens a round:
            none of it at 1, and all of it at a whole block.
        value: A value model, whose step-level GAE replaces group advantages.
        process_reward: A judge's rewards along the response.
        gamma: The discount per round. null: 0.99 with a process reward, and otherwise 1.
        gae_lambda: The lambda of GAE, with a value model or a process reward.
        mean: Average the loss per sequence and then over sequences, or over all tokens.
        offload: Keep the reference on the CPU between uses.
    """

    def __init__(
        self,
        states: StateKind = "all",
        shrink: Limit = 1,
        mask_rate: tuple[Share, Share] = (0.0, 1.0),
        clip_low: Share = 0.2,
        clip_high: Margin = 0.2,
        kl_weight: Weight = 0.01,
        kl_anchor: Literal["old", "reference"] = "old",
        reference: str | None = None,
        refresh_every: Limit | None = None,
        old_logprobs: Literal["sampler", "recompute"] = "sampler",
        standardize: bool = True,
        accuracy_band: tuple[Share, Share] | None = None,
        truncated: Truncation = "wrong",
        speed_reward: SignedWeight = 0.0,
        value: ValueModel | None = None,
        process_reward: ProcessReward | None = None,
        gamma: Share | None = None,
        gae_lambda: Share = 1.0,
        mean: Mean = "token",
        offload: bool = False,
    ) -> None:
        super().__init__(mean)
        self.states, self.shrink, self.mask_rate = states, shrink, mask_rate
        self.clip_low, self.clip_high, self.old_logprobs = clip_low, clip_high, old_logprobs
        self.kl_weight, self.kl_anchor, self.refresh_every = kl_weight, kl_anchor, refresh_every
        self.reference = Frozen(reference, offload)
        self.standardize, self.accuracy_band = standardize, accuracy_band
        self.truncated, self.speed_reward = truncated, speed_reward
        self.value, self.process_reward = value, process_reward
        self.gamma = (0.99 if process_reward else 1.0) if gamma is None else gamma
        self.gae_lambda = gae_lambda
        self._token_rewards: dict[Example, np.ndarray] = {}

    def prepare(self, samples: list[Sample], step: Step) -> list[Example]:
        if self.refresh_every and step.number > 1 and (step.number - 1) % self.refresh_every == 0:
            self.reference.refresh(step.policy, step.backend.gather)
        size = step.policy.block_size
        # Only a value model can learn from the rewards themselves, with no group to compare.
        grouped = self.standardize and any(sample.index for sample in samples)
        raw = self.value is not None and not (grouped or self.process_reward)
        groups = []
        for group in episodes_by_prompt(samples, self.truncated, self.speed_reward, size):
            groups += [group] if (useful := self._teaches(group, raw)) else []
            step.log("train/groups_dropped", float(not useful))

        along = self.process_reward.token_rewards(groups, step) if self.process_reward else {}
        examples, self._token_rewards = [], {}
        for group in groups:
            advantages = group_advantages([x.reward for x in group], self.standardize)
            for episode, advantage in zip(group, advantages, strict=True):
                sample, trajectory = episode.sample, episode.sample.trajectory
                examples.append(
                    Example(sample, self._states(sample, step), {"advantage": advantage})
                )
                if self.value or self.process_reward:
                    last = episode.reward if raw else advantage
                    rounds = trajectory.rounds[: trajectory.length]
                    rewards = on_last_round(rounds, len(rounds), last) + along.get(id(sample), 0.0)
                    self._token_rewards[examples[-1]] = rewards
        return examples

    def annotate(self, examples: list[Example], step: Step) -> None:
        if self.states == "all" and self.shrink == 1 and self.old_logprobs == "sampler":
            old = [example.pick(example.sample.trajectory.logprobs) for example in examples]
        else:
            old = step.logprobs(examples, temperature=step.temperature)
        anchors = old
        if self.kl_anchor == "reference":
            with self.reference.use(step.policy, step.backend.device) as reference:
                anchors = step.logprobs(examples, reference, step.temperature)
        values = self.value.read(examples, step) if self.value else None
        for number, example in enumerate(examples):
            example.data |= {"old": old[number], "anchor": anchors[number]}
            if example in self._token_rewards:
                self._spread_over_rounds(example, values[number] if values else None)

    def loss(self, tokens: Tokens, step: Step) -> Tensor:
        logprob, advantage = tokens.logprob(step.temperature), tokens.data["advantage"]
        log_ratio = logprob - tokens.data["old"]
        gain = clipped_gain(log_ratio, advantage, self.clip_low, self.clip_high, step)
        kl = sampled_kl(logprob - tokens.data["anchor"], step)
        return self.kl_weight * kl - gain if self.kl_weight else -gain

    def hidden_loss(self, forward: Forward, step: Step) -> Tensor | None:
        return self.value.loss(forward, step) if self.value else None

    def check(self, setting: Setting) -> None:
        low, high = self.accuracy_band or (0, 1)
        needs_group = not self.value or self.process_reward or self.accuracy_band
        require(
            type(self).__name__,
            (
                setting.samples_per_prompt > 1 or not needs_group,
                "group advantages, process rewards and accuracy_band compare the samples of a "
                "prompt, so model.samples_per_prompt must be at least 2",
            ),
            temperature_check(setting.rollout.temperature),
            (self.states == "all" or not self.value, "a value model needs states: all"),
            (
                self.kl_anchor == "reference" or not (self.reference.name or self.refresh_every),
                "reference and refresh_every need kl_anchor: reference",
            ),
            (low <= high, "accuracy_band must be [low, high], between 0 and 1"),
            (
                bool(self.value or self.process_reward) or self.gamma == self.gae_lambda == 1,
                "gamma and gae_lambda need a value model or a process reward",
            ),
            (
                not self.speed_reward or setting.rollout.unmasking in ("dynamic", "entropy"),
                "speed_reward needs rounds that can vary: dynamic or entropy unmasking",
            ),
            *state_checks(self.states, self.shrink, self.mask_rate),
        )
        setting.require_reference(type(self).__name__, self.reference.name)
        setting.require_rows(type(self).__name__, "graders")

    def frozen_models(self) -> dict[str, Frozen]:
        return {"reference": self.reference} if self.kl_anchor == "reference" else {}

    def load(self, policy: Policy, config: PolicyConfig, dtype: torch.dtype) -> None:
        super().load(policy, config, dtype)
        if self.value:
            self.value.load(policy, config)
        if self.process_reward:
            self.process_reward.load(dtype)

    def parameter_groups(self) -> list[dict[str, Any]]:
        scale = self.value.lr_scale if self.value else 1.0
        return [group | {"lr_scale": scale} for group in super().parameter_groups()]

    def _teaches(self, group: list[Episode], raw: bool) -> bool:
        if not group or not in_band(group, self.accuracy_band):
            return False
        if self.process_reward:
            return len(group) > 1
        return raw or len({episode.reward for episode in group}) > 1

    def _states(self, sample: Sample, step: Step) -> States:
        if self.states == "all":
            return step.blocks(sample).rounds(self.shrink, once=True)
        return step.blocks(sample).states(self.states, mask_rate=self.mask_rate)

    def _spread_over_rounds(self, example: Example, scored_values: Tensor | None) -> None:
        rewards = self._token_rewards[example]
        values = np.zeros_like(rewards)
        if scored_values is not None:
            values[example.places] = scored_values.numpy()
        rounds = example.sample.trajectory.rounds[: len(rewards)]
        gamma, lam = self.gamma, self.gae_lambda
        returns, advantages = returns_and_advantages(rounds, rewards, values, gamma, lam)
        found = {"value": values, "return": returns, "advantage": advantages}
        example.data |= {name: example.pick(row) for name, row in found.items()}
