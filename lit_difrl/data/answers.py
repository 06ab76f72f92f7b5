"""Gold answers and multiple-choice options, from the ways that data sets write them."""

import json
import random
import re
from decimal import Decimal
from string import ascii_uppercase as LETTERS
from typing import Any

from lit_difrl.data.columns import BadField, brief, is_blank, unpack

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_COMMA_NUMBER = re.compile(r"[-+]?(\d+|\d{1,3}([. \u00a0\u202f]\d{3})+),\d+")
_POINT_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
_LETTER = re.compile(r"\(?([A-Za-z])[).:]?")
_LABEL = re.compile(r"\s*\(?([A-Za-z])\s?[).:]\s*")
_MISSING = re.compile(r"n/a|nan|#(n/a|name\?|(div/0|value|ref|num|null)!)", re.IGNORECASE)
_LISTED_OPTIONS = re.compile(r"(^|\s)\(?A[).:].*\s\(?B[).:]", re.DOTALL)


def as_text(value: Any) -> str:
    """42, 42.0 and "42" are all "42"."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float | Decimal):
        digits = format(Decimal(str(value)), "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return str(value)


def is_missing(answer: Any) -> bool:
    """Empty, or what people, pandas and spreadsheets write in place of a value."""
    return is_blank(answer) or (
        isinstance(answer, str) and bool(_MISSING.fullmatch(answer.strip()))
    )


def single(value: Any) -> Any:
    """The item of `["42"]`, also as a CSV cell spells it. An interval like "[1, 2]" is kept."""
    if isinstance(value, str) and value.startswith(('["', "['")):
        value = unpack(value)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def final_answer(text: str) -> str:
    """The answer itself, also from a worked solution that ends in GSM8K's `#### 1,250`."""
    if "####" not in text:
        return text.strip()
    answer = text.rpartition("####")[2].strip()
    return answer.replace(",", "") if _THOUSANDS.fullmatch(answer) else answer


def with_decimal_point(answer: str, field: str, decimal: str | None, delimiter: str | None) -> str:
    """Spreadsheets that separate cells by semicolons also tend to write 1,5 for 1.5."""
    if decimal == "point" or (decimal is None and delimiter != ";"):
        return answer
    if not (_COMMA_NUMBER.fullmatch(answer) or _POINT_THOUSANDS.fullmatch(answer)):
        return answer
    if decimal is None:
        raise BadField(field, f"is {answer!r}, which is ambiguous; set `decimal` to comma or point")
    return re.sub(r"[.\s]", "", answer).replace(",", ".")


def as_letter(answer: str) -> str | None:
    match = _LETTER.fullmatch(answer)
    return match[1].upper() if match else None


def lists_options(question: str) -> bool:
    """Whether a question's own text goes "A. ... B. ..."."""
    return bool(_LISTED_OPTIONS.search(question[-4000:]))


def read_choices(value: Any, field: str) -> tuple[list[str], list[str]]:
    """The options' texts, and the labels that the data set gives them, if it does."""
    value = unpack(value)
    labels: list[Any] = []
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        value, labels = value["text"], value.get("label") or []
    elif isinstance(value, dict):
        value, labels = [v for v in value.values() if v is not None], list(value)
    if not isinstance(value, list) or not 2 <= len(value) <= len(LETTERS):
        raise BadField(field, f'must list 2 to 26 options, like ["3", "4"], not {brief(value)}')
    if any(option is None or isinstance(option, list | dict) for option in value):
        raise BadField(field, f"must hold a text for each option, not {brief(value)}")
    options = [as_text(option).strip() for option in value]
    marks = [_LABEL.match(option) for option in options]
    if all(mark and mark[1].upper() == own for mark, own in zip(marks, LETTERS, strict=False)):
        options = [_LABEL.sub("", option, count=1) for option in options]
    return options, [as_text(label) for label in labels[: len(options)]]


def correct_option(answer: Any, field: str, options: list[str], labels: list[str]) -> int | None:
    """The right option's index, from a label, a letter, an index from 0, or its own text."""
    if is_blank(answer):
        return None
    text = as_text(answer).strip()
    if text in labels:
        return labels.index(text)
    if (letter := as_letter(text)) and LETTERS.index(letter) < len(options):
        return LETTERS.index(letter)
    if index := re.fullmatch(r"(\d{1,9})(\.0+)?", text):
        if int(index[1]) < len(options):
            return int(index[1])
    elif options.count(text) == 1:
        return options.index(text)
    last = len(options) - 1
    raise BadField(
        field,
        f"is {brief(answer)}, which names none of the {len(options)} options; use a letter from A"
        f" to {LETTERS[last]}, or an index from 0 to {last}",
    )


def shuffled(options: list[str], correct: int | None, key: str) -> tuple[list[str], int | None]:
    """An order that depends on `key` alone, so that every run sees the same one."""
    draw = random.Random(key.encode(errors="replace")).random
    order = sorted(range(len(options)), key=lambda _: draw())
    return [options[index] for index in order], None if correct is None else order.index(correct)
