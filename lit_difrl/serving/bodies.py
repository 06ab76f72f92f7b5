"""The bodies of OpenAI's two completion requests, as far as the engine can honour them."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from lit_difrl.sampling.config import DraftSource, Unmasking
from lit_difrl.serving.limits import LONGEST_STOP, MOST_STOPS, ApiError

Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")
"""They ask nothing of the response."""


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    harmless: ClassVar[dict[str, list[Any]]] = {}
    """Fields that the engine lacks, with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if value not in [None, *cls.harmless.get(name, [])] and name not in _LABELS
        }


class StreamOptions(_Strict):
    harmless = {"include_obfuscation": [False], "continuous_usage_stats": [False]}
    include_usage: bool = False


class Body(_Strict):
    harmless = {
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "top_logprobs"), [0]),
        **dict.fromkeys(("repetition_penalty", "best_of"), [1]),
        **dict.fromkeys(("echo", "store"), [False]),
        **dict.fromkeys(("tools", "functions"), [[]]),
        "logit_bias": [{}],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [False, True],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "service_tier": ["auto", "default"],
        "suffix": [""],
    }

    model: str | None = None
    n: int = Field(1, ge=1)
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_new_tokens: int | None = Field(None, ge=1)
    stop: list[Stop] | None = Field(None, max_length=MOST_STOPS)
    temperature: float | None = Field(None, le=2)
    top_p: float | None = None
    top_k: int | None = None
    unmasking: Unmasking | None = None
    threshold: float | None = None
    entropy_bound: float | None = None
    steps_per_block: int | None = None
    block_size: int | None = None
    draft: DraftSource | None = None
    draft_rows: int | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @classmethod
    def read(cls, content: bytes) -> Self:
        try:
            return cls.model_validate(from_json(content))
        except ValidationError as error:
            raise _explained(error) from None
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON in UTF-8: {error}") from None

    @property
    def token_limit(self) -> int | None:
        given = {self.max_tokens, self.max_completion_tokens, self.max_new_tokens} - {None}
        if len(given) > 1:
            message = "The token limit has two values. Give it under one name."
            raise ApiError(400, message, "max_tokens")
        return next(iter(given), None)


class Part(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    harmless = {"tool_calls": [[]], "annotations": [[]]}
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part]

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, given: Any) -> Any:
        return [{"type": "text", "text": given}] if isinstance(given, str) else given

    def turn(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "".join(part.text for part in self.content)}


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    chat_options: dict[str, Any] = {}


class TextBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]] = Field(union_mode="left_to_right")
    logprobs: int | None = None

    @model_validator(mode="after")
    def _no_alternatives(self) -> Self:
        if self.logprobs:
            message = "logprobs above 0 is not supported. 0 gives those of the chosen tokens."
            raise ApiError(400, message, "logprobs", "unsupported_parameter")
        return self


def _explained(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    # A union's branches are in the path too.
    path = [x for x in map(str, first["loc"]) if "[" not in x and x != "str"]
    param = ".".join(path)[:200] or None
    if first["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported.", param, "unsupported_parameter")
    return ApiError(400, f"{param or 'The body'}: {first['msg']}.", param)
