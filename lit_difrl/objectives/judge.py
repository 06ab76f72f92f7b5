"""Any Hugging Face causal model as the judge of a partial solution."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_difrl import draws
from lit_difrl.data.template_date import with_fixed_date
from lit_difrl.errors import UserError
from lit_difrl.policy.hub import first_line, quiet
from lit_difrl.types import Row

PROMPT = """\
Below are a problem, its correct final answer, and the beginning of someone's solution.

Problem:
{question}

Correct final answer:
{answer}

The solution so far:
{prefix}

The solution is cut off, which is no fault. Check what it says so far. End your reply with \
\\boxed{{1}} if it is sound and can lead to the correct answer, or \\boxed{{-1}} if it is not."""


@dataclass(frozen=True)
class Case:
    """One vote to take."""

    row: Row
    prefix: str
    key: int


def read_vote(reply: str) -> int:
    """The last boxed +1 or -1 in a reply; 0 if it has none."""
    boxed = re.findall(r"\\boxed\{\s*([-+]?1)\s*\}", reply.replace("\N{MINUS SIGN}", "-"))
    return int(boxed[-1]) if boxed else 0


@dataclass
class ModelJudge:
    """Samples verdicts with transformers' `generate`, so any architecture will do."""

    name: str
    max_new_tokens: int
    temperature: float
    batch_size: int
    chat_options: dict[str, Any]
    offload: bool
    model: Any = None

    def load(self, dtype: torch.dtype) -> None:
        if self.model is not None:
            return
        try:
            with quiet(), torch.random.fork_rng(devices=[]):
                self.tokenizer: Any = AutoTokenizer.from_pretrained(self.name, padding_side="left")
                self.model = AutoModelForCausalLM.from_pretrained(self.name, dtype=dtype).eval()
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load the judge {self.name}: {first_line(error)}") from error
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def replies(self, cases: list[Case], device: torch.device) -> list[str]:
        self.model.to(device)
        starts = range(0, len(cases), self.batch_size)
        replies = [
            r for at in starts for r in self._reply(cases[at : at + self.batch_size], device)
        ]
        if self.offload:
            self.model.to("cpu")
        return replies

    def _reply(self, cases: list[Case], device: torch.device) -> list[str]:
        tokenizer = self.tokenizer
        inputs = tokenizer(
            [self._prompt(case) for case in cases],
            add_special_tokens=not tokenizer.chat_template,
            return_token_type_ids=False,
            padding=True,
            return_tensors="pt",
        ).to(device)
        given = inputs["input_ids"].shape[1]
        context = getattr(self.model.config, "max_position_embeddings", None)
        if context and given + self.max_new_tokens > context:
            raise UserError(
                f"ProcessReward: a prefix of {given} tokens and max_new_tokens "
                f"({self.max_new_tokens}) exceed the judge's context of {context}"
            )
        keys = np.array([case.key for case in cases], np.uint64)

        def draw(token_ids: Tensor, logits: Tensor) -> Tensor:
            """Leave only a token drawn by hash, so that batching and ranks change no vote."""
            uniform = torch.from_numpy(draws.uniform(keys, token_ids.shape[1] - given)).to(device)
            mass = (logits.double() / self.temperature).softmax(-1).cumsum(-1)
            drawn = torch.searchsorted(mass, uniform[:, None] * mass[:, -1:])
            return torch.full_like(logits, -torch.inf).scatter(1, drawn, 0.0)

        with quiet():
            output = self.model.generate(
                **inputs,
                do_sample=False,
                num_beams=1,
                logits_processor=[draw],
                max_new_tokens=self.max_new_tokens,
                pad_token_id=tokenizer.pad_token_id,
                synced_gpus=False,
            )
        return tokenizer.batch_decode(output[:, given:], skip_special_tokens=True)

    def _prompt(self, case: Case) -> str:
        question, answer = case.row.messages[-1]["content"], case.row.answer or "(not given)"
        text = PROMPT.format(question=question, answer=answer, prefix=case.prefix)
        if not self.tokenizer.chat_template:
            return text + "\n\n"
        return self.tokenizer.apply_chat_template(
            [{"role": "user", "content": text}],
            tokenize=False,
            add_generation_prompt=True,
            **with_fixed_date(self.tokenizer, self.chat_options),
        )
