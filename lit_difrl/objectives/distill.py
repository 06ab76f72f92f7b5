"""On-policy distillation from an autoregressive teacher (OPDLM)."""

from __future__ import annotations

from typing import Annotated, Literal

import torch
from torch import Tensor

from lit_difrl.bounds import Bounds, Divisor, Limit, Share
from lit_difrl.errors import require
from lit_difrl.objectives.divergences import jensen_shannon, kl, with_rest
from lit_difrl.policy import inspect_model
from lit_difrl.policy.vocabulary import EXCLUDED
from lit_difrl.training.example import Example
from lit_difrl.training.forward import Forward
from lit_difrl.training.frozen import Frozen
from lit_difrl.training.head import Tokens
from lit_difrl.training.objective import Mean, Objective, Setting
from lit_difrl.training.states import StateKind, state_checks
from lit_difrl.training.step import Step
from lit_difrl.types import Origin, Row, Sample


class Distill(Objective):
    """At each masked position, match what the teacher predicts from the clean tokens before it.

    Args:
        teacher: Any autoregressive model with the policy's tokenizer. null: the starting model.
        divergence: `kl` mixes forward and reverse KL by `reverse_weight`. `jsd` is the
            Jensen-Shannon divergence, weighted by `jsd_alpha`.
        reverse_weight: 0 is forward KL, from the teacher to the student, and 1 is reverse KL.
        jsd_alpha: The teacher's share of the mixture.
        top_k: Compare only the teacher's k likeliest tokens. null: the whole vocabulary.
        teacher_temperature: Divides the teacher's logits.
        states: For each block, `one` of the rounds that sampled it or `all` of them, or a
            `random` masking, or a `coupled` pair of one and its complement.
        shrink: With `all`, merge this many consecutive rounds.
        mask_rate: The range that `random` and `coupled` draw each block's masking rate from.
        score_stop_token: Whether a sampled stop token counts in the loss.
        off_policy_share: The share of prompts that use their row's `response`, with `random`
            states, in place of a rollout.
        mean: Average the loss per sequence and then over sequences, or over all tokens.
        offload: Keep the teacher on the CPU between uses.
    """

    def __init__(
        self,
        teacher: str | None = None,
        divergence: Literal["kl", "jsd"] = "kl",
        reverse_weight: Share = 0.0,
        jsd_alpha: Annotated[float, Bounds(1e-12, 1, below=True)] = 0.5,
        top_k: Limit | None = None,
        teacher_temperature: Divisor = 1.0,
        states: StateKind = "one",
        shrink: Limit = 1,
        mask_rate: tuple[Share, Share] = (0.0, 1.0),
        score_stop_token: bool = True,
        off_policy_share: Share = 0.0,
        mean: Mean = "sequence",
        offload: bool = False,
    ) -> None:
        super().__init__(mean)
        self.teacher = Frozen(teacher, offload, teaches=True)
        self.divergence, self.reverse_weight, self.jsd_alpha = divergence, reverse_weight, jsd_alpha
        self.top_k, self.teacher_temperature = top_k, teacher_temperature
        self.states, self.shrink, self.mask_rate = states, shrink, mask_rate
        self.score_stop_token, self.off_policy_share = score_stop_token, off_policy_share

    def check(self, setting: Setting) -> None:
        name = self.teacher.name
        teacher = inspect_model(name, as_teacher=True) if name else setting.model
        require(
            "Distill",
            (
                teacher.autoregressive,
                f"the teacher must be autoregressive, and {teacher.name} is a block-diffusion "
                "model. Name one with model.objective.init_args.teacher",
            ),
            (
                setting.rollout.max_new_tokens < teacher.context,
                f"rollout.max_new_tokens is beyond the teacher's context of {teacher.context}",
            ),
            (self.divergence == "kl" or not self.reverse_weight, "reverse_weight is for kl only"),
            (
                not self.off_policy_share or setting.stream.has("response") > 0,
                "off_policy_share needs training rows with a `response`, and there are none",
            ),
            *state_checks(self.states, self.shrink, self.mask_rate),
        )

    def frozen_models(self) -> dict[str, Frozen]:
        return {"teacher": self.teacher}

    def origins(self, row: Row, chance: float) -> tuple[Origin, ...]:
        off_policy = row.response is not None and chance < self.off_policy_share
        return ("response",) if off_policy else ("rollout",)

    def prepare(self, samples: list[Sample], step: Step) -> list[Example]:
        examples = []
        for sample in samples:
            sampled, trajectory = sample.origin == "rollout", sample.trajectory
            skip = sampled and trajectory.stop_reason == "stop_token" and not self.score_stop_token
            blocks = step.blocks(sample, trajectory.length - skip)
            states = blocks.states(
                self.states if sampled else "random", self.shrink, self.mask_rate
            )
            examples.append(Example(sample, states))
            step.log("train/off_policy", float(not sampled))
        return examples

    def annotate(self, examples: list[Example], step: Step) -> None:
        with self.teacher.use(step.policy, step.backend.device, self.top_k is None) as teacher:
            models = (step.policy, teacher)
            # Spare embedding rows differ between sizes of one family, and stand for no token.
            self._width = min(model.vocab_size for model in models)
            self._masks = [model.mask_id for model in models if model.mask_id < self._width]
            rows = step.read(examples, self._read_teacher, teacher, causal=True)
        for example, row in zip(examples, rows, strict=True):
            example.data["teacher"] = row

    def loss(self, tokens: Tokens, step: Step) -> Tensor:
        same_tokens = tokens.logits.shape[1] == self._width and len(set(self._masks)) == 1
        log_q = tokens.log_softmax if same_tokens else self._over_shared(tokens.logits)
        teacher, weight = tokens.data["teacher"], self.reverse_weight
        if self.top_k is None:
            model = self.teacher.model or step.policy
            head = tokens.head_weight if model is step.policy else model.head.weight
            log_p = self._teacher_logprobs(model.logits(teacher, head))
            forward = (log_p, log_q)
        else:
            kept = teacher.shape[1] // 2
            ids, log_p = teacher[:, :kept].long(), teacher[:, kept:]
            forward = (log_p[:, :kept], log_q.gather(1, ids))
            if weight or self.divergence == "jsd":
                log_q = with_rest(log_q, ids)
        if self.divergence == "jsd":
            return jensen_shannon(log_p, log_q, self.jsd_alpha)
        return (1 - weight) * kl(*forward) + weight * kl(log_q, log_p) if weight else kl(*forward)

    def _read_teacher(self, forward: Forward) -> Tensor:
        """Hidden states, whose logits the loss makes a chunk at a time; or the top k themselves."""
        if self.top_k is None:
            return forward.predictors.to(forward.backend.compute_dtype)
        count = min(self.top_k, self._width)

        def top(logits: Tensor, _: Tensor) -> Tensor:
            log_p = self._teacher_logprobs(logits)
            ids = log_p.topk(count).indices
            return torch.cat([ids.float(), with_rest(log_p, ids)], dim=1)  # ids are exact in fp32

        return forward.map_logits(top)

    def _teacher_logprobs(self, logits: Tensor) -> Tensor:
        logits = logits[:, : self._width]
        if self.teacher_temperature != 1:
            logits /= self.teacher_temperature
        logits[:, self._masks] = EXCLUDED
        return logits.log_softmax(-1)

    def _over_shared(self, logits: Tensor) -> Tensor:
        masks = torch.tensor(self._masks, dtype=torch.int64, device=logits.device)
        return logits[:, : self._width].index_fill(1, masks, EXCLUDED).log_softmax(-1)
