"""Models and decodings side by side, on the same prompts and by the same clock."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from typing import Any, get_args

import torch

from lit_difrl.data.encoding import encode_prompt, with_open_reasoning
from lit_difrl.errors import UserError
from lit_difrl.policy import ModelInfo, inspect_model
from lit_difrl.rewards import GraderPool
from lit_difrl.rewards.paired import paired_difference
from lit_difrl.rewards.tally import Tally
from lit_difrl.sampling import Decoding, Engine, EngineConfig, Request
from lit_difrl.sampling.config import DraftSource
from lit_difrl.sampling.generation import load, response_key
from lit_difrl.types import Response, Row, Trajectory

log = logging.getLogger(__name__)

DEFAULTS = Decoding(max_new_tokens=128, temperature=0.0)
_WARM_UP_TOKENS = 12
_OF_DRAFTING = {"draft", "draft_rows"}
_OF_DENOISING = {"unmasking", "threshold", "entropy_bound", "steps_per_block", "block_size"}


@dataclass(frozen=True)
class Entry:
    """What one row of the table runs."""

    model: str
    name: str
    """The settings that tell it from the other rows, such as `draft lookup`."""
    decoding: Decoding


@dataclass(frozen=True)
class Figures:
    """One row of the table. docs/compare.md defines the figures."""

    model: str
    decoding: str
    prompts: int
    accuracy: float | None
    standard_error: float | None
    identical: float
    truncated: float
    tokens: int
    forwards: int
    tokens_per_forward: float
    seconds: float
    tokens_per_second: float
    speedup: float
    settings: dict[str, Any]
    difference: float | None = None
    difference_low: float | None = None
    difference_high: float | None = None


def plan(models: Sequence[str], choices: Mapping[str, Sequence[Any]]) -> list[Entry]:
    """An entry for each model and each combination of values, checked with no weights loaded.

    `choices` holds the values to try for any fields of `Decoding`.
    """
    infos = [inspect_model(model) for model in models]
    mixed = len({info.autoregressive for info in infos}) > 1
    entries = []
    for model, info in zip(models, infos, strict=True):
        # So that a student's thresholds leave its teacher one row, which decodes as itself.
        foreign = _OF_DENOISING if info.autoregressive else _OF_DRAFTING
        own = {name: values for name, values in choices.items() if not (mixed and name in foreign)}
        if info.drafter:
            own.setdefault("draft", get_args(DraftSource))
        named = [name for name in own if len(own[name]) > 1 or name in _OF_DRAFTING]
        for values in product(*own.values()):
            settings = dict(zip(own, values, strict=True))
            label = ", ".join(f"{name} {settings[name]}" for name in named)
            entries.append(Entry(model, label, replace(DEFAULTS, **settings)))
            _check(entries[-1], info)
    return entries


def compare(
    entries: Sequence[Entry],
    rows: Sequence[Row],
    *,
    batch: int = 1,
    seed: int = 0,
    device: str | torch.device | None = None,
    grader_workers: int | None = None,
    track: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> list[Figures]:
    """Answer `rows` with every entry, `batch` at a time.

    The timed turns pass through `track`, which may show progress, or raise to abandon the work.
    """
    with GraderPool(grader_workers) as graders:
        graders.check(spec for row in rows for spec in row.graders)
    engines = {
        model: load(model, device=device, engine=EngineConfig(max_active=batch)).engine
        for model in dict.fromkeys(entry.model for entry in entries)
    }
    sides = [_Side(entry, engines[entry.model]) for entry in entries]
    for side in sides:
        side.encode(rows, seed)
    slots = _fitting(sides, len(rows))
    batches = [slots[start : start + batch] for start in range(0, len(slots), batch)]
    for side in sides:
        side.warm_up(batches)
    # By turns, so that a machine that slows down does so for all alike. The first at a batch
    # tends to be slower, so that place goes round.
    turns = [
        (some, sides[(number + place) % len(sides)])
        for number, some in enumerate(batches)
        for place in range(len(sides))
    ]
    for some, side in track(turns):
        side.answer(some)
    with graders:
        return [side.figures([rows[slot] for slot in slots], sides[0], graders) for side in sides]


@dataclass
class _Side:
    """An entry at work."""

    entry: Entry
    engine: Engine
    requests: list[Request] = field(default_factory=list)
    responses: list[Trajectory] = field(default_factory=list)
    correct: list[bool | None] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return sum(response.length for response in self.responses)

    def encode(self, rows: Sequence[Row], seed: int) -> None:
        for slot, row in enumerate(rows):
            prompt_ids = encode_prompt(self.engine.policy.tokenizer, row)
            key = response_key(seed, slot)
            self.requests.append(Request(prompt_ids, key, row.max_new_tokens))

    def warm_up(self, batches: list[list[int]]) -> None:
        """A first call builds kernels and packs weights. A GPU captures a graph for every shape."""
        whole = self.engine.policy.device.type == "cuda"
        for slots in batches if whole else batches[:1]:
            requests = [self.requests[slot] for slot in slots]
            short = [replace(r, max_new_tokens=min(r.limit, _WARM_UP_TOKENS)) for r in requests]
            self.engine.generate(requests if whole else short, self.entry.decoding)

    def answer(self, slots: list[int]) -> None:
        requests, start = [self.requests[slot] for slot in slots], time.perf_counter()
        self.responses += self.engine.generate(requests, self.entry.decoding)
        self.seconds += time.perf_counter() - start

    def figures(self, rows: Sequence[Row], first: _Side, graders: GraderPool) -> Figures:
        entry, made, tally = self.entry, self.responses, Tally()
        responses = [Response(t.text, t.truncated, t.length, t.round_count) for t in made]
        tokenizer, pairs = self.engine.policy.tokenizer, zip(rows, made, strict=True)
        rows = [with_open_reasoning(tokenizer, row, t.prompt_ids) for row, t in pairs]
        grades = graders.grade(rows, responses)
        for slot, grade in enumerate(grades):
            tally.add(str(slot), grade)
        self.correct = [grade.correct for grade in grades]
        paired = None if self is first else paired_difference([self.correct], [first.correct])
        if failures := [grade.failure for grade in grades if grade.failure]:
            message = "%s: a grader failed on %d of %d responses, such as: %.200r"
            log.warning(message, entry.model, len(failures), len(made), failures[0])
        scores, forwards = tally.summary(), sum(t.forwards for t in made)
        # By text, since two models need not share a tokenizer.
        same = sum(a.text == b.text for a, b in zip(made, first.responses, strict=True))
        speed = self.tokens / self.seconds
        return Figures(
            model=entry.model,
            decoding=entry.name,
            prompts=len(made),
            accuracy=scores["accuracy"],
            standard_error=scores["standard_error"],
            identical=same / len(made),
            truncated=sum(t.truncated for t in made) / len(made),
            tokens=self.tokens,
            forwards=forwards,
            tokens_per_forward=self.tokens / forwards,
            seconds=self.seconds,
            tokens_per_second=speed,
            speedup=speed / (first.tokens / first.seconds),
            settings=asdict(entry.decoding),
            difference=paired.mean if paired else None,
            difference_low=paired.low if paired else None,
            difference_high=paired.high if paired else None,
        )


def _check(entry: Entry, info: ModelInfo) -> None:
    decoding, block_size = entry.decoding, 1 if info.autoregressive else info.block_size
    decoding.check(entry.model, block_size, info.context)
    causal = info.autoregressive and decoding.block_size in (None, 1)
    decoding.check_draft(entry.model, causal, info.drafter is not None)


def _fitting(sides: Sequence[_Side], prompts: int) -> list[int]:
    """The slots of the prompts that every side can answer, so that all answer the same."""
    slots = [
        slot
        for slot in range(prompts)
        if all(side.engine.fits(side.requests[slot], side.entry.decoding) for side in sides)
    ]
    if not slots:
        raise UserError("No prompt leaves room for max_new_tokens in every model's context.")
    if len(slots) < prompts:
        message = "Left out %d of %d prompts, which with max_new_tokens exceed a model's context."
        log.warning(message, prompts - len(slots), prompts)
    return slots
