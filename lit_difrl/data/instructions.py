"""Prompts that are not one cell of text: a list of user turns, or an instruction and its input."""

from typing import Any

from lit_difrl.data.answers import as_text
from lit_difrl.data.columns import BadField, brief, folded, is_blank, unpack
from lit_difrl.data.row_warnings import RowWarnings


def first_turn(value: Any) -> str:
    """MT-Bench's shape. The later turns follow replies that the record does not hold."""
    turns = unpack(value)
    if is_blank(turns):
        raise BadField("turns", "is empty")
    if not (isinstance(turns, list) and all(isinstance(turn, str) for turn in turns)):
        raise BadField(
            "turns",
            f"must list the user's turns as text; it holds {brief(turns)}. For one text or for"
            " messages with roles, set `columns: {question: turns}`",
        )
    if is_blank(turns[0]):
        raise BadField("turns", "starts with an empty turn")
    return turns[0]


def read_instruction(fields: dict[str, Any], place: str, warnings: RowWarnings) -> tuple[str, str]:
    """The prompt and the output, which may be "", in Alpaca's, Dolly's or Self-Instruct's shape."""
    if not (instruction := _text(fields, "instruction")):
        raise BadField("instruction", "is empty")
    if not is_blank(unpack(fields.get("history"))):
        raise BadField("history", "is not read; give a conversation as `messages`")
    instances = _instances(fields.get("instances")) or [fields]
    if len(instances) > 1:
        warnings.add("have several instances, of which only the first is read", place)
    parts = [instruction, _text(instances[0], "context"), _text(instances[0], "input")]
    return "\n\n".join(filter(None, parts)), _text(instances[0], "output")


def _instances(value: Any) -> list[dict[str, Any]]:
    listed = unpack(value)
    if isinstance(listed, dict) and all(isinstance(cells, list) for cells in listed.values()):
        # The Hub stores a list of records as a record of lists.
        rows = zip(*listed.values(), strict=False)
        listed = [dict(zip(listed, cells, strict=True)) for cells in rows]
    if is_blank(listed):
        return []
    if isinstance(listed, list) and all(isinstance(each, dict) for each in listed):
        instances = list(map(folded, listed))
        if not instances[0].keys().isdisjoint(("input", "output")):
            return instances
    raise BadField("instances", f"must list objects with input and output; it holds {brief(value)}")


def _text(fields: dict[str, Any], column: str) -> str:
    value = fields.get(column)
    if is_blank(value):
        return ""
    if isinstance(value, list | dict | bytes):
        raise BadField(column, f"must be text; it holds {brief(value)}")
    return as_text(value)
