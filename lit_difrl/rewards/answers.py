"""Finding the final answer in a response or in a worked solution."""

from __future__ import annotations

import re
from decimal import Decimal

from lit_difrl.types import Response, Row

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^$\s]+")
_LIST_SEPARATOR = re.compile(
    r"(?:[\s$,]|\\[,; ()]|\\q?quad|(?:\\text\{\s*)?(?:and|or)\s*\}?){1,12}"
)
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S[^\n]*)")
_STATED = re.compile(r"\banswer[*_\"']{0,3}(?: is\b:?| ?[:=])(?:\*\*)?\s*(?=\S)", re.IGNORECASE)
_DISPLAY_OR_LINE = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$|[^\n]*", re.DOTALL)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_NUMBER = re.compile(
    r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
)
_TYPESET = str.maketrans("−－．０１２３４５６７８９", "--.0123456789")


def final_text(response: Response, row: Row) -> str:
    """The assistant's whole turn, prefill included, less any finished reasoning."""
    return (row.prefill + response.text).rpartition("</think>")[2]


def gold_answer(answer: str) -> str:
    """The answer itself, if it was given as a worked solution."""
    hashes = _HASHES.findall(answer)
    return (boxed_answer(answer) or (hashes[-1] if hashes else answer)).strip()


def boxed_answer(text: str) -> str | None:
    """What the last closed box holds. Boxes listed together, as in `[1] or [2]`, are one list."""
    boxes = _boxes(text)
    if not boxes:
        return None
    start, _, content = boxes.pop()
    contents = [content]
    while boxes and _is_list_separator(text[boxes[-1][1] : start]):
        start, _, content = boxes.pop()
        contents.append(content)
    return ", ".join(dict.fromkeys(reversed(contents)))


def stated_answer(text: str) -> str | None:
    """The last `<answer>` element, or the rest of the line after the last `####` or `Answer:`."""
    if tagged := _TAGGED.findall(text):
        return tagged[-1].strip()
    starts = [match.end() for match in _STATED.finditer(text)]
    # With more text after it, `####` is a Markdown heading unless a number follows.
    starts += [
        match.start(1)
        for match in _HASHES.finditer(text)
        if match.end() >= len(text.rstrip()) or plain_number(match[1]) is not None
    ]
    stated = _DISPLAY_OR_LINE.match(text, max(starts)) if starts else None
    return " ".join(stated[0].split()) if stated else None


def plain_number(text: str) -> Decimal | None:
    """The value of a number such as `042`, `4.2E+1` or `-1,250`, or None for anything else."""
    text = text.strip().translate(_TYPESET)
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


def _is_list_separator(text: str) -> bool:
    return bool(len(text) < 40 and _LIST_SEPARATOR.fullmatch(text) and re.search(",|and|or", text))


def _boxes(text: str) -> list[tuple[int, int, str]]:
    """The start, end and content of each outermost box that is closed and not empty."""
    closing, opened = {}, []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened:
            closing[opened.pop()] = brace.end()
    boxes: list[tuple[int, int, str]] = []
    for box in _BOX.finditer(text):
        if boxes and box.start() < boxes[-1][1]:
            continue
        if box.end() in closing:
            end = closing[box.end()]
            content = text[box.end() + 1 : end - 1].strip()
        elif not text.startswith("{", box.end()) and (word := _UNBRACED.match(text, box.end())):
            end, content = word.end(), word[0].rstrip(".,")
        else:
            continue
        if content:
            boxes.append((box.start(), end, content))
    return boxes
