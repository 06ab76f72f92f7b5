"""A sample as a line of JSON, which people read, reports replay and `lit-difrl score` regrades."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, get_args

from lit_difrl.data.encoding import with_open_reasoning
from lit_difrl.rewards import grading_record
from lit_difrl.runs.files import SAMPLE_VERSION, SAMPLES, write_if_possible
from lit_difrl.types import Sample

Line = dict[str, Any]
SampleKind = Literal["eval", "rollout"]
_LONGEST_CHARACTER = 4
"""In bytes, and so in tokens."""


def samples_path(folder: Path, kind: SampleKind, step: int) -> Path:
    return folder / SAMPLES / f"{kind}-{step:06d}.jsonl"


def samples_paths(folder: Path, kind: SampleKind) -> dict[int, Path]:
    """The files of one kind, by step and in order."""
    paths = (folder / SAMPLES).glob("*.jsonl")
    named = ((re.fullmatch(rf"{kind}-(\d+)", path.stem), path) for path in paths)
    return dict(sorted((int(name[1]), path) for name, path in named if name))


def write_samples(folder: Path, kind: SampleKind, step: int, lines: Iterable[Line]) -> None:
    text = (json_line({"step": step} | line) for line in lines)
    write_if_possible(samples_path(folder, kind, step), text)


def forget_samples_after(folder: Path, last_step: int) -> None:
    """Those of the steps that a killed run took after its last checkpoint."""
    for kind in get_args(SampleKind):
        for step, path in samples_paths(folder, kind).items():
            if step > last_step:
                path.unlink(missing_ok=True)


def read_lines(path: Path) -> Iterator[Line]:
    """A damaged line, or one of a newer format, costs only itself."""
    with path.open(encoding="utf-8", errors="replace") as file:
        for text in file:
            with suppress(ValueError, KeyError, TypeError):
                if (line := json.loads(text))["version"] <= SAMPLE_VERSION:
                    yield line


def sample_record(sample: Sample, tokenizer: Any, regradable: bool = True) -> Line:
    """`regradable` adds all that the row's graders need, which for code can be megabytes."""
    row, trajectory, grade = sample.row, sample.trajectory, sample.grade
    row = with_open_reasoning(tokenizer, row, trajectory.prompt_ids)
    token_ids = trajectory.token_ids[: trajectory.length]
    record = {
        "version": SAMPLE_VERSION,
        "id": row.id,
        "slot": sample.slot,
        "index": sample.index,
        "domain": row.domain,
        "prompt": row.messages[-1]["content"] if row.messages else "",
        "response": trajectory.text,
        "answer": row.answer,
        "extracted": grade.extracted,
        "correct": grade.correct,
        "reward": sample.reward,
        "reason": grade.reason,
        "failure": grade.failure,
        "stop_reason": trajectory.stop_reason,
        "origin": sample.origin,
        "dropped": sample.dropped,
        "prompt_tokens": len(trajectory.prompt_ids),
        "tokens": trajectory.length,
        "round_count": trajectory.round_count,
        "forwards": trajectory.forwards,
        "token_ids": token_ids,
        "token_texts": token_texts(token_ids, tokenizer),
        "rounds": trajectory.rounds[: trajectory.length],
    }
    return record | grading_record(row) if regradable else record


def json_line(record: Line) -> str:
    """ASCII only, so that neither a lone surrogate nor a terminal escape is written as it is."""
    return json.dumps(record) + "\n"


def token_texts(token_ids: list[int], tokenizer: Any) -> list[str]:
    """Each token's part of the text. A character made of several tokens goes to the last."""
    texts, start = [], 0
    for end in range(1, len(token_ids) + 1):
        text = _decode_after(tokenizer, tuple(token_ids[start:end]), start > 0)
        unfinished = text.endswith("\ufffd") and end - start < _LONGEST_CHARACTER
        if unfinished and end < len(token_ids):
            texts.append("")
        else:
            texts.append(text)
            start = end
    return texts


@lru_cache(maxsize=2**16)
def _decode_after(tokenizer: Any, token_ids: tuple[int, ...], inside: bool) -> str:
    # SentencePiece drops the space that opens a text, so give later tokens something to follow.
    before = tokenizer.encode("a", add_special_tokens=False) if inside else []
    return tokenizer.decode([*before, *token_ids])[len(tokenizer.decode(before)) :]
