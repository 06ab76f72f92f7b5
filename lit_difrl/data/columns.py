"""A record as its file holds it, the limits on one, and how its columns are found."""

import re
import unicodedata
from functools import lru_cache
from typing import Any, NamedTuple

from lit_difrl.data.literals import parse_literal
from lit_difrl.errors import UserError

MAX_RECORD_CHARACTERS = 256 * 2**20
MAX_PROMPT_CHARACTERS = 4 * 2**20
MAX_NESTING = 64

TOO_LARGE = f"the row is over the limit of {MAX_RECORD_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels; flatten it"


class Record(NamedTuple):
    fields: dict[str, Any]
    place: str
    """Such as `train.jsonl, line 3`."""
    problem: str | None = None
    """Why the record could not be read, where the reader can go on to the next."""
    delimiter: str | None = None
    """Set if the record came from CSV, where every value is text."""


class BadField(UserError):
    """A field that makes no sense. Whoever catches it knows the record's place."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"field {field!r} {problem}")


@lru_cache(maxsize=4096)
def fold(column: str) -> str:
    """The spelling by which columns are compared: `Ground-Truth Answer` is ground_truth_answer."""
    return re.sub(r"[\s-]+", "_", column.replace("\ufeff", "").strip()).lower()


@lru_cache(maxsize=4096)
def keyword(text: str) -> str:
    """The spelling by which domains and roles are compared: ` Science.` is science."""
    return unicodedata.normalize("NFKC", text).strip().removesuffix(".").lower()


def folded(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields under their folded names. Of `Answer` and `answer`, the second wins."""
    result = {fold(name): value for name, value in fields.items()}
    if len(result) < len(fields):
        result.update((name, value) for name, value in fields.items() if name == fold(name))
    return result


def find(fields: dict[str, Any], column: str) -> Any:
    """A column of folded fields, or a dotted path such as `answers.0`. None if there is none."""
    name = fold(column)
    if name in fields or "." not in name:
        return fields.get(name)
    value: Any = fields
    for key in name.split("."):
        value = unpack(value)
        if isinstance(value, dict):
            value = folded(value).get(key)
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return None
    return value


def is_blank(value: Any) -> bool:
    """Whether a cell is empty. 0 and False are values, and NaN is how pandas writes none."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or value == []


def unpack(value: Any) -> Any:
    """The list or mapping that a cell spells as JSON or as Python, else the cell as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    parsed = parse_literal(value.strip())
    return parsed if isinstance(parsed, list | dict) and not too_deep(parsed) else value


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    return True


def brief(value: Any) -> str:
    """A value for a message: short, and with control characters escaped."""
    text = repr(value[:80] if isinstance(value, str | list) else value)
    return text if len(text) <= 60 else text[:57] + "..."
