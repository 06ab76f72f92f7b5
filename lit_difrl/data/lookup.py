"""The built-in task: read one of three facts back from a sentence.

Lee is a pilot, lives in Oslo and is 56 years old. How old is Lee?
"""

import random
import re
import zlib
from collections.abc import Iterator

from lit_difrl.data.columns import Record
from lit_difrl.types import Grade, Response, Row

GRADERS = {"lookup": f"{__name__}.has_fact", "lookup_strict": f"{__name__}.has_only_fact"}
DEFAULT_ROWS = {"train": 2000, "test": 120}
MAX_ROWS = 20_000

_NAMES = "Lee Sam Tom Anna Ben Kim Max Eva Dan Amy Joe Mia Leo Sara Tim Jane Paul Emma Bob Lucy"
_JOBS = "pilot nurse doctor teacher farmer lawyer chef dentist painter driver singer writer"
_CITIES = "Oslo Paris Rome Tokyo Cairo London Berlin Madrid Dublin Boston Sydney Vienna Delhi Seoul"
_ASKED = {
    "age": ("How old is {name}?", "{name} is {age} years old."),
    "city": ("Where does {name} live?", "{name} lives in {city}."),
    "job": ("What is {name}'s job?", "{name} is a {job}."),
}
# Tokens drawn in one round often repeat each other, and a speed reward would pay for the repeats.
_STUTTER = re.compile(r"\b(\w+)\W+\1\b|([^\w\s*])\2", re.IGNORECASE)


def lookup_records(split: str) -> Iterator[Record]:
    """The same rows in every run. A hash of its facts puts each person in one split only."""
    draw = random.Random(split).random
    pools = [_NAMES.split(), _JOBS.split(), _CITIES.split(), [str(age) for age in range(20, 80)]]
    seen: set[str] = set()
    while len(seen) < MAX_ROWS:
        name, job, city, age = (pool[int(draw() * len(pool))] for pool in pools)
        sentence = f"{name} is a {job}, lives in {city} and is {age} years old."
        if sentence in seen or (zlib.crc32(sentence.encode()) % 5 == 0) != (split == "test"):
            continue
        asked = list(_ASKED)[len(seen) % len(_ASKED)]
        seen.add(sentence)
        facts = {"name": name, "job": job, "city": city, "age": age}
        question, response = (text.format(**facts) for text in _ASKED[asked])
        fields = {
            "id": f"lookup-{split}-{len(seen)}",
            "question": f"{sentence} {question}",
            "answer": facts[asked],
            "response": response,
            "domain": "lookup",
            "asked": asked,
        }
        yield Record(fields | facts, f"lookup, row {len(seen)}")


def has_fact(response: Response, row: Row) -> Grade:
    """Right if the response holds the fact that was asked for."""
    found = _mentions(response.text, row.answer or "")
    return Grade(float(found), found, row.answer if found else None)


def has_only_fact(response: Response, row: Row) -> Grade:
    """Right if it also holds neither other fact, does not stutter, and ends in time.

    The fact alone earns 0.3.
    """
    found = _mentions(response.text, row.answer or "")
    others = [row.columns[fact] for fact in _ASKED if fact != row.columns["asked"]]
    only = not any(_mentions(response.text, other) for other in others)
    correct = found and only and not response.truncated and not _STUTTER.search(response.text)
    return Grade(0.3 * found + 0.7 * correct, correct, row.answer if found else None)


def _mentions(text: str, word: str) -> bool:
    return bool(re.search(rf"\b{re.escape(word)}\b", text, re.IGNORECASE))
