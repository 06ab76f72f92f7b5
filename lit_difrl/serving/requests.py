"""From the body of an HTTP request to the engine's requests, within the limits."""

from __future__ import annotations

import inspect
import re
import secrets
from dataclasses import dataclass, fields, replace
from typing import Any

from lit_difrl.errors import UserError
from lit_difrl.sampling import Decoding, Request
from lit_difrl.sampling.generation import Generator, response_key
from lit_difrl.serving.bodies import Body, ChatBody, TextBody
from lit_difrl.serving.limits import ApiError, Limits

TEXT_TOKENS = 16
"""OpenAI's default for `/v1/completions`."""


@dataclass
class RequestBuilder:
    model: Generator
    name: str
    defaults: Decoding
    chat_options: dict[str, Any]
    limits: Limits
    capacity: int

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"There is no model {name!r:.200}. This server has {self.name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def build(self, body: ChatBody | TextBody) -> list[Request]:
        """`n` for each prompt. Their draws are those of `generate` with each prompt `n` times."""
        self.check_name(body.model)
        decoding = self._decoding(body)
        prompts = self._chat(body) if isinstance(body, ChatBody) else self._texts(body)
        seed = secrets.randbits(63) if body.seed is None else body.seed
        requests: list[Request] = []
        for prompt in prompts:
            own = self._within_context(len(prompt), decoding, body.token_limit)
            self.model.engine.check(Request(prompt, decoding=own))
            keys = [response_key(seed, len(requests) + i) for i in range(body.n)]
            requests += [Request(prompt, key, decoding=own) for key in keys]
        return requests

    def _decoding(self, body: Body) -> Decoding:
        given = body.model_dump(include={x.name for x in fields(Decoding)}, exclude_none=True)
        usual = self.defaults.max_new_tokens
        usual = usual if isinstance(body, ChatBody) else min(usual, TEXT_TOKENS)
        given["max_new_tokens"] = body.token_limit or usual
        size = self.defaults.block_size or self.model.policy.block_size
        if body.block_size not in (None, size):  # it could not join the batch, and would stall it
            message = f"This server's block_size is {size}. Start another with --block_size."
            raise ApiError(400, message, "block_size")
        decoding = replace(self.defaults, **given)
        decoding.check("Cannot decode", size)
        return decoding

    def _within_context(self, tokens: int, decoding: Decoding, asked: int | None) -> Decoding:
        room, longest = self.model.engine.room(tokens, decoding), self.limits.prompt_tokens
        if longest and tokens > longest:
            problem = f"this server takes at most {longest}"
        elif room < (asked or 1):
            context = self.model.policy.context
            problem = f"with {asked or 1} more, that is beyond the model's context of {context}"
        else:
            return replace(decoding, max_new_tokens=min(room, decoding.max_new_tokens))
        message = f"The prompt has {tokens} tokens: {problem}."
        raise ApiError(400, message, code="context_length_exceeded")

    def _check_count(self, responses: int) -> None:
        if responses > (most := min(self.limits.n, self.capacity)):
            message = f"This asks for {responses} responses, and a request may have {most}."
            raise ApiError(400, message, "n")

    def _chat(self, body: ChatBody) -> list[list[int]]:
        self._check_count(body.n)
        tokenizer = self.model.policy.tokenizer
        options = body.chat_options | body.chat_template_kwargs
        # transformers' own arguments would let a client bring a template, which is a program.
        reserved = inspect.signature(tokenizer.apply_chat_template).parameters
        variables = set(re.findall(r"\w+", str(tokenizer.chat_template))) - {*reserved, "messages"}
        if unknown := sorted(options.keys() - variables):
            message = f"The chat template has no option {unknown[0]!r:.200}."
            raise ApiError(400, message, "chat_template_kwargs", "unsupported_parameter")
        turns = [message.turn() for message in body.messages]
        try:
            return [self.model.request(turns, chat_options=self.chat_options | options).prompt_ids]
        except TypeError as error:
            raise UserError(f"The chat template refuses these options: {error}") from None

    def _texts(self, body: TextBody) -> list[list[int]]:
        given: Any = body.prompt
        several = given and not isinstance(given, str) and type(given[0]) is not int
        prompts = given if several else [given]
        self._check_count(body.n * len(prompts))
        encode = self.model.policy.tokenizer.encode
        return [encode(x, verbose=False) if isinstance(x, str) else x for x in prompts]
