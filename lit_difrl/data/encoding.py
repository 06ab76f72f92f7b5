"""Token ids of prompts and of reference responses."""

import inspect
import logging
from functools import cache
from typing import Any

from jinja2 import TemplateError

from lit_difrl.errors import UserError
from lit_difrl.types import Row

log = logging.getLogger(__name__)


def encode_prompt(tokenizer: Any, row: Row) -> list[int]:
    """The row's turns in the chat template, then its prefill.

    An empty system turn means none at all, even where the template would add one of its own.
    """
    if not (tokenizer.chat_template or row.chat_options.get("chat_template")):
        raise UserError(
            "the model's tokenizer has no chat template. Use an instruction-tuned model, or give"
            " the source one with `chat_options: {chat_template: ...}`"
        )
    _check_options(tokenizer, row.chat_options)
    try:
        if row.messages[0] == {"role": "system", "content": ""} and row.messages[1:]:
            text = _without_system_turn(tokenizer, row)
        else:
            text = _render(tokenizer, row, row.messages)
    except TemplateError as error:
        raise UserError(f"the chat template refuses row {row.id!r}: {error}") from None
    # The template writes the special tokens that it wants, BOS among them.
    return tokenizer.encode(text + row.prefill, add_special_tokens=False, verbose=False)


def encode_response(tokenizer: Any, text: str, stop_id: int) -> list[int]:
    """A reference response, with one stop token at its end."""
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return ids if ids[-1:] == [stop_id] else [*ids, stop_id]


def _check_options(tokenizer: Any, options: dict[str, Any]) -> None:
    """transformers hands any keyword to the template, so a misspelt one would do nothing."""
    template = str(options.get("chat_template") or tokenizer.chat_template)
    for name in options:
        if name not in template and name not in _parameters(tokenizer):
            _warn_once(f"chat_options: the chat template does not use {name!r}, so it does nothing")


def _parameters(tokenizer: Any) -> set[str]:
    return set(inspect.signature(tokenizer.apply_chat_template).parameters)


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _render(tokenizer: Any, row: Row, messages: list[dict[str, str]], reply: bool = True) -> str:
    options = row.chat_options | {"tokenize": False, "add_generation_prompt": reply}
    return tokenizer.apply_chat_template(messages, **options)


def _without_system_turn(tokenizer: Any, row: Row) -> str:
    unprompted = _render(tokenizer, row, row.messages[1:])
    try:
        whole = _render(tokenizer, row, row.messages)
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
