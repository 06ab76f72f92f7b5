"""The `choice` grader."""

from __future__ import annotations

import re
import string

from lit_difrl.errors import UserError
from lit_difrl.rewards.answers import final_text, gold_answer
from lit_difrl.types import Grade, Response, Row

_DEFAULT_CHOICES = 10
_OPENERS = r"(?:[\s*_`\"'$(\[{:=>–—-]|\\[(\[]|\\(?:text|math)[a-z]*\s*\{){0,12}"
_LEAD = (
    r"(?:(?P<box>\\boxed\s*\{)|####|(?i:"
    r"\b(?:answer|ans|(?:correct|right|best|final) (?:option|choice))(?![a-z])[*_\"']{0,3}"
    r"(?:\s+(?:is|(?:would|should|must|will) be)\b(?: therefore| thus)?)?\.?"
    r"|\b(?:option|choice) is\b|\bI (?:would )?(?:choose|pick|select)\b))"
)
_LETTER = r"(?<![^\W_])(?P<letter>[A-Za-z])(?![^\W_]|['’]\w|\.[a-z]\.)"
_STATED = re.compile(rf"{_LEAD}{_OPENERS}(?:(?i:option|choice|letter)\b{_OPENERS})?{_LETTER}")
_AFFIRMED = re.compile(rf"{_LETTER}[)*]{{0,3}} is (?:the )?(?:correct|right|best|answer)\b")
_OPENING = re.compile(rf"{_OPENERS}{_LETTER}(?=[.):*]|\s*$)")
_ALONE = re.compile(_LETTER)
_ALTERNATIVE = re.compile(
    r"[)*}$]{0,3} ?(?:/|,|,? ?or |,? ?and ) ?[(*$]{0,3}(?:\\boxed\{)?([A-Z])"
    r"(?=[.,)*/}]| or | and |[ \t]*$)",
    re.MULTILINE,
)
_WORD_FOLLOWS = re.compile(r" (?!is\b|since\b|because\b|as\b|and\b|or\b|which\b|but\b)[a-z]")
_ENDS_CLAUSE = re.compile(r"[.)*}\]\"'$<]|[ \t]*$", re.MULTILINE)


class ChoiceGrader:
    """Right if the response settles on the gold letter."""

    def __call__(self, response: Response, row: Row) -> Grade | None:
        if row.answer is None:
            return None
        gold = gold_answer(row.answer).strip("().").upper()
        if not re.fullmatch("[A-Z]", gold):
            raise UserError(f"the gold answer {row.answer!r:.60} is not a letter")
        choices = row.columns.get("choices")
        count = len(choices) if isinstance(choices, list) else _DEFAULT_CHOICES
        letters = string.ascii_uppercase[: max(count, string.ascii_uppercase.index(gold) + 1)]
        letter = extract_letter(final_text(response, row), letters)
        return Grade(float(letter == gold), letter == gold, letter)


def extract_letter(text: str, letters: str) -> str | None:
    """The chosen letter, from the plainest kind of statement that the text has."""

    def choices(pattern: re.Pattern[str]) -> list[re.Match[str]]:
        return [match for match in pattern.finditer(text) if _is_choice(match, letters)]

    statements = choices(_STATED)
    if found := [match for match in statements if match["box"]] or statements or choices(_AFFIRMED):
        last = found[-1]
        # "A or B" chooses nothing, whichever of the two was matched.
        for match in found[-2:]:
            other = _ALTERNATIVE.match(text, match.end())
            if other and other.end() >= last.end() and other[1] in letters:
                return last["letter"].upper() if other[1] == match["letter"] else None
        return last["letter"].upper()
    mentioned = [match for match in choices(_ALONE) if match["letter"].isupper()]
    labels = {match["letter"] for match in mentioned if text.startswith((")", "."), match.end())}
    opening = _OPENING.match(text)
    if opening and _is_choice(opening, letters) and len(labels) <= 1:
        return opening["letter"].upper()
    last_line = text.rstrip().rfind("\n")
    closing = {match["letter"] for match in mentioned if match.start() > last_line}
    # The last line of a copied list of options is no choice.
    if len(labels) > 1 and _OPENING.match(text, last_line + 1):
        return None
    return closing.pop() if len(closing) == 1 else None


def _is_choice(match: re.Match[str], letters: str) -> bool:
    """False for a letter that is no option, or is a word: the article `a`, the pronoun `I`."""
    letter, text = match["letter"], match.string
    if letter.upper() not in letters:
        return False
    if letter.islower():
        return bool(_ENDS_CLAUSE.match(text, match.end()))
    return not (letter in "AI" and _WORD_FOLLOWS.match(text, match.end()))
