"""What GSPO, ESPO and SPG share: a response is judged against the others to its prompt."""

from __future__ import annotations

from dataclasses import replace

from lit_difrl.errors import require
from lit_difrl.objectives.advantages import Values, group_advantages
from lit_difrl.objectives.groups import Truncation, episodes_by_prompt
from lit_difrl.objectives.ratios import temperature_check
from lit_difrl.objectives.sequence import SequenceObjective
from lit_difrl.training.example import Example
from lit_difrl.training.objective import Setting
from lit_difrl.training.step import Step
from lit_difrl.types import Sample


class GroupRelative(SequenceObjective):
    """Gives each example an `advantage`, and states that are drawn anew for each pass.

    A group with equal rewards stays, as in the authors' code: it counts in the mean and the KL.
    """

    truncated: Truncation = "keep"

    def draw(self, sample: Sample, step: Step, number: int) -> Example:
        """The response in its states for that pass, from 0."""
        raise NotImplementedError

    def advantages(self, rewards: list[float]) -> Values:
        return group_advantages(rewards, standardize=False)

    def check(self, setting: Setting) -> None:
        require(
            type(self).__name__,
            (
                setting.samples_per_prompt > 1,
                "it compares the samples of a prompt, so model.samples_per_prompt must be at "
                "least 2",
            ),
            temperature_check(setting.rollout.temperature),
        )
        super().check(setting)
        setting.require_rows(type(self).__name__, "graders")

    def prepare(self, samples: list[Sample], step: Step) -> list[Example]:
        examples = []
        for group in episodes_by_prompt(samples, self.truncated):
            step.log("train/groups_dropped", float(len(group) < 2))
            if len(group) > 1:
                advantages = self.advantages([episode.reward for episode in group])
                for episode, advantage in zip(group, advantages, strict=True):
                    examples.append(self.draw(episode.sample, step, 0))
                    examples[-1].data["advantage"] = advantage
        return examples

    def redraw(self, example: Example, step: Step, number: int) -> Example:
        fresh = self.draw(example.sample, step, number)
        return replace(fresh, data=example.data | fresh.data)
