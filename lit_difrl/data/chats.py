"""Chat turns, from a string or from a list of messages."""

from typing import Any

from lit_difrl.data.answers import as_text
from lit_difrl.data.columns import BadField, brief, keyword, unpack

Turns = list[dict[str, str]]

_ROLES = {"human": "user", "gpt": "assistant"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}


def read_turns(value: Any, field: str, role: str) -> Turns:
    """A list of messages as it is, and anything else as one turn of `role`."""
    if isinstance(value, str):
        is_chat = value.startswith("[") and ("role" in value or "from" in value)
        parsed = unpack(value) if is_chat else None
        if not (isinstance(parsed, list) and all(map(_has_role, parsed))):
            return [{"role": role, "content": value}]
        value = parsed
    if isinstance(value, list):
        return [_turn(message, field) for message in value]
    if isinstance(value, dict):
        return [_turn(value, field)]
    if isinstance(value, bytes):
        raise BadField(field, "holds bytes; it must be text")
    return [{"role": role, "content": as_text(value)}]


def _has_role(message: Any) -> bool:
    return isinstance(message, dict) and ("role" in message or "from" in message)


def _turn(message: Any, field: str) -> dict[str, str]:
    if not _has_role(message):
        raise BadField(
            field, f"must be text, or messages with a role and content; it holds {brief(message)}"
        )
    role = message.get("role") or message.get("from")
    content = message.get("content", message.get("value"))
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if keyword(str(role)) not in _ROLES:
        raise BadField(field, f"has the role {brief(role)}; use system, user, assistant or tool")
    if not isinstance(content, str):
        raise BadField(field, f"has a message whose content is not text: {brief(content)}")
    return {"role": _ROLES[keyword(role)], "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
