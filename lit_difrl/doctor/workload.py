"""What a run asks of each device, as far as memory goes. It is read from the settings alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from lit_difrl.data.datamodule import DataModule
from lit_difrl.doctor.sizes import Sizes
from lit_difrl.module import DiffusionRL
from lit_difrl.objectives import Draft, Objective
from lit_difrl.policy import inspect_model

USUAL_TOKENS = 512
"""In a prompt where `data.max_prompt_tokens` sets no limit, and in a row's own response."""


@dataclass(frozen=True)
class Placement:
    """The devices, and how the run is spread over them."""

    ranks: int = 1
    ranks_per_host: int = 1
    gpu_bytes: float = 0.0
    """Of one GPU. 0: it runs on the CPU."""
    mixed: bool = False
    """Whether it computes in bf16."""
    stage: int = 0
    """ZeRO's, or 0."""
    offload_optimizer: bool = False
    offload_parameters: bool = False


@dataclass(frozen=True)
class Helper:
    """A teacher, a reference or a judge."""

    name: str
    sizes: Sizes
    offload: bool


class Workload:
    def __init__(self, module: DiffusionRL, data: DataModule, evaluates: bool) -> None:
        config, objective = module.policy_config, module.objective
        info = inspect_model(config.name, config.revision)
        terms = [term for *_, term in objective.parts()]
        self.policy = policy = Sizes(config.name, config.revision, config.lora or config.drafter)
        self.has_adapter, self.checkpointing = bool(config.lora), config.gradient_checkpointing
        values = [getattr(term, "value", None) for term in terms]
        self.trained_copies = 1 + sum(value.backbone == "own" for value in values if value)
        self.optimizer_states = _optimizer_states(module)
        self.helpers = _helpers(objective, policy, self.has_adapter)
        self.engine, self.micro_batch_tokens = module.engine, module.update.micro_batch_tokens

        prompt = min(data.max_prompt_tokens or USUAL_TOKENS, policy.context)
        response = USUAL_TOKENS if objective.offline else module.rollout.max_new_tokens
        rollout = data.prompts_per_step * module.samples_per_prompt
        sampled, longest = (0, 0) if objective.offline else (rollout, response)
        if evaluates and data.eval:
            limits = [source.limit or math.inf for source in data.eval.values()]
            sampled = max(sampled, int(min(sum(limits), 2**31)))
            longest = max([longest, *(x.max_new_tokens for x in module.evaluation.values())])
        self.sampled, self.sampled_tokens = sampled, min(prompt + longest, policy.context)
        """The most responses in a rollout or an evaluation, over all ranks, and the longest."""

        block_size, shift = info.grid(config)
        if info.family.full_attention:
            states = max(_rounds(term, response) for term in terms) * (prompt + response)
        else:
            runs_states = config.drafter or info.drafter or not info.is_causal(block_size, shift)
            states = bool(runs_states) * max(_rounds(term, block_size) for term in terms) * response
        self.trained = min(module.update.sequences or rollout, rollout)
        """The most sequences in an update, over all ranks."""
        self.clean_tokens, self.state_tokens = min(prompt + response, policy.context), states
        """Of the longest of them."""


def _rounds(term: Objective, block_size: int) -> float:
    """The most states that hold one token."""
    if isinstance(term, Draft):
        return term.anchors * sum(term.decay**depth for depth in range(4))
    kinds = {"all": block_size / getattr(term, "shrink", 1), "coupled": 2}
    return kinds.get(getattr(term, "states", ""), 1)


def _helpers(objective: Objective, policy: Sizes, has_adapter: bool) -> list[Helper]:
    found = [
        Helper(role, Sizes(model.name) if model.name else policy, model.offload)
        for role, model in objective.frozen_models().items()
        if model.name or not has_adapter
    ]
    rewards = [getattr(x, "process_reward", None) for *_, x in objective.parts()]
    judges = [getattr(x, "judge", None) for x in rewards]
    return found + [Helper("judge", Sizes(x.name), x.offload) for x in judges if x]


def _optimizer_states(module: DiffusionRL) -> int:
    """How many numbers the optimizer keeps for each weight."""
    weight = torch.nn.Parameter(torch.ones(2, 2))
    optimizer, weight.grad = module.make_optimizer([weight]), torch.ones(2, 2)
    optimizer.step(lambda: 0.0)
    kept = optimizer.state[weight].values()
    return sum(torch.is_tensor(value) and value.shape == weight.shape for value in kept)
