"""Token ids of prompts and of reference responses."""

import logging
import re
from dataclasses import replace
from functools import cache
from inspect import signature
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from lit_difrl.data.template_date import with_fixed_date
from lit_difrl.errors import UserError
from lit_difrl.types import Row

log = logging.getLogger(__name__)

_OPEN, _CLOSE = "<think>", "</think>"
_OPENING_TOKENS = 16


def encode_prompt(tokenizer: Any, row: Row) -> list[int]:
    """The row's turns in the chat template, then its prefill.

    An empty system turn means none at all, even where the template would add one of its own.
    """
    return _encode(tokenizer, _prompt(tokenizer, row) + row.prefill)


def encode_reference(
    tokenizer: Any, row: Row, text: str, stop_id: int
) -> tuple[list[int], list[int]]:
    """The ids that the chat template gives the row and that reply, as a prompt and a response.

    The prompt is `encode_prompt`'s as far as the two agree: Qwen3's empty `<think>` block, for
    one, gives way to a reference that has reasoning of its own.
    """
    opening, stop = _prompt(tokenizer, row), tokenizer.decode([stop_id])
    prompt, text = opening + row.prefill, text.removesuffix(stop)
    if text.lstrip().startswith(_OPEN) and _CLOSE not in text:
        text += f"\n{_CLOSE}"
    continued = _continuing(prompt, text)
    whole = _with_reply(tokenizer, row, opening, row.prefill + continued if row.prefill else text)
    prompt_ids = _encode(tokenizer, prompt)
    if whole is None or (row.prefill and not whole.startswith(prompt)):
        return prompt_ids, encode_response(tokenizer, continued, stop_id)
    if (end := whole.rfind(stop)) >= len(commonprefix([whole, prompt])):
        whole = whole[:end]
    ids = _encode(tokenizer, whole)
    shared = len(commonprefix([prompt_ids, ids]))  # type: ignore[type-var]
    return ids[:shared], [*ids[shared:], stop_id]


def with_open_reasoning(tokenizer: Any, row: Row, prompt_ids: list[int]) -> Row:
    """The row as graders need it: a `<think>` that the chat template opened joins its prefill."""
    ending = tokenizer.decode(prompt_ids[-len(row.prefill.encode()) - _OPENING_TOKENS :])
    opened = re.search(rf"{_OPEN}\s*\Z", ending.removesuffix(row.prefill))
    return replace(row, prefill=opened[0] + row.prefill) if opened else row


def encode_response(tokenizer: Any, text: str, stop_id: int) -> list[int]:
    """A reference response, with one stop token at its end."""
    ids = _encode(tokenizer, text)
    return ids if ids[-1:] == [stop_id] else [*ids, stop_id]


def _encode(tokenizer: Any, text: str) -> list[int]:
    # The template writes the special tokens that it wants, BOS among them.
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _prompt(tokenizer: Any, row: Row) -> str:
    if not (tokenizer.chat_template or row.chat_options.get("chat_template")):
        raise UserError(
            "the model's tokenizer has no chat template. Use an instruction-tuned model, or give"
            " the source one with `chat_options: {chat_template: ...}`"
        )
    _check_options(tokenizer, row.chat_options)
    try:
        return _conversation(tokenizer, row, reply=True)
    except TemplateError as error:
        raise UserError(f"the chat template refuses row {row.id!r}: {error}") from None


def _with_reply(tokenizer: Any, row: Row, prompt: str, reply: str) -> str | None:
    """The conversation with the reply as its last turn. None if that is not fit to train on."""
    answered = replace(row, messages=[*row.messages, {"role": "assistant", "content": reply}])
    try:
        asked = commonprefix([prompt, _conversation(tokenizer, row, reply=False)])
        whole = _conversation(tokenizer, answered, reply=False)
    except TemplateError:  # A template may serve prompts only.
        return None
    # Mistral's moves the system prompt once there is a reply, and DeepSeek-R1's drops reasoning.
    turn, parts = whole[len(asked) :], re.split(f"{_OPEN}|{_CLOSE}", reply)
    return whole if whole.startswith(asked) and all(p.strip() in turn for p in parts) else None


def _continuing(prompt: str, text: str) -> str:
    """The text as it can follow a prompt that has just opened its reasoning, or closed it."""
    reasoning, closed, answer = text.rpartition(_CLOSE)
    if prompt.rstrip().endswith(_CLOSE) and closed:
        return answer.lstrip("\n")
    if not prompt.rstrip().endswith(_OPEN):
        return text
    if not closed:
        return "\n" * (not prompt.endswith("\n")) + f"\n{_CLOSE}\n\n{text}"
    if not reasoning.lstrip().startswith(_OPEN):
        return text
    text = text.partition(_OPEN)[2]
    return text.removeprefix("\n") if prompt.endswith("\n") else text


def _check_options(tokenizer: Any, options: dict[str, Any]) -> None:
    """transformers hands any keyword to the template, so a misspelt one would do nothing."""
    template = str(options.get("chat_template") or tokenizer.chat_template)
    for name in options:
        if name not in template and name not in signature(tokenizer.apply_chat_template).parameters:
            _warn_once(f"chat_options: the chat template does not use {name!r}, so it does nothing")


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _conversation(tokenizer: Any, row: Row, reply: bool) -> str:
    if row.messages[0] == {"role": "system", "content": ""} and row.messages[1:]:
        return _without_system_turn(tokenizer, row, reply)
    return _render(tokenizer, row, row.messages, reply)


def _render(tokenizer: Any, row: Row, messages: list[dict[str, str]], reply: bool) -> str:
    options = row.chat_options | {"tokenize": False, "add_generation_prompt": reply}
    return tokenizer.apply_chat_template(messages, **with_fixed_date(tokenizer, options))


def _without_system_turn(tokenizer: Any, row: Row, reply: bool) -> str:
    unprompted = _render(tokenizer, row, row.messages[1:], reply)
    try:
        whole = _render(tokenizer, row, row.messages, reply)
        system_turn = _render(tokenizer, row, row.messages[:1], reply=False)
    except TemplateError:  # A template that takes no system turn adds none.
        return unprompted
    if not whole.startswith(system_turn):  # The system prompt is woven into the user's turn.
        return min(unprompted, whole, key=len)
    bos = tokenizer.bos_token or ""
    # SmolLM2's BOS is the marker that opens every turn, so the next turn brings its own.
    rest = whole.removeprefix(system_turn)
    if system_turn.startswith(bos) and not rest.startswith(bos):
        rest = bos + rest
    return min(unprompted, rest, key=len)
