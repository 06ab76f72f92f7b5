"""An objective of your own, whose class_path is examples.own_objective.BestOfN."""

from torch import Tensor

from lit_difrl.objectives import Example, Objective, Setting, Step, Tokens
from lit_difrl.types import Sample


class BestOfN(Objective):
    """Imitates the best response to each prompt, if its reward is at least `min_reward`."""

    def __init__(self, min_reward: float = 1.0) -> None:
        super().__init__(mean="token")
        self.min_reward = min_reward

    def check(self, setting: Setting) -> None:
        setting.require_rows("BestOfN", "graders")

    def prepare(self, samples: list[Sample], step: Step) -> list[Example]:
        good = [s for s in samples if s.reward is not None and s.reward >= self.min_reward]
        best = {s.slot: s for s in sorted(good, key=lambda s: s.reward)}
        step.log("train/imitated", len(best))
        return [Example(s, step.blocks(s).states("all")) for s in best.values()]

    def loss(self, tokens: Tokens, step: Step) -> Tensor:
        return -tokens.logprob()
