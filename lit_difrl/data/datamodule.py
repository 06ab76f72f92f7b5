"""The LightningDataModule: the prompt stream, the evaluation sets and their graders."""

import logging
import re
from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

from lit_difrl.bounds import Count, Limit, LimitOrZero
from lit_difrl.data import checks
from lit_difrl.data.columns import keyword
from lit_difrl.data.loading import load_rows
from lit_difrl.data.rows import Rows
from lit_difrl.data.source import Source, Stage
from lit_difrl.data.stream import Mixture, Order, PromptStream
from lit_difrl.errors import UserError, checked, require
from lit_difrl.rewards import GraderPool
from lit_difrl.types import Batch, Grade, Response, Row

log = logging.getLogger(__name__)
_warn = rank_zero_only(log.warning)


@dataclass(frozen=True)
class EvalSet:
    """One entry of `data.eval` or `data.test`, loaded."""

    name: str
    rows: Rows
    samples_per_prompt: int
    max_new_tokens: int | None
    fingerprint: str
    origin: str
    """Where its rows are from, in words."""


class DataModule(LightningDataModule):
    """The rows that a run trains and evaluates on.

    Args:
        train: The sources to train on, mixed together.
        eval: The validation sets, by name. They are scored during a run, and pick `best/`.
        prompts_per_step: The prompts in one step, over all ranks.
        stages: For continual training, in place of `train`: stages with their own data and length.
        max_prompt_tokens: Longer prompts are dropped and counted. In evaluation they are wrong.
        order: `shuffled` visits each row once an epoch, and `random` draws with replacement.
        ordered_epochs: How many epochs keep the files' order first, as a curriculum.
        ungraded_domains: Domains whose training rollouts are not graded, to save the time.
        grader_workers: Grading processes for each rank. By default its share of the CPUs.
        test: The test sets, by name. `test` scores them, and so does `fit` once, when it ends.
        limit_eval_prompts: With false, `max_prompt_tokens` applies to training alone.
    """

    @checked("data")
    def __init__(
        self,
        train: list[Source] | None = None,
        eval: dict[str, Source] | None = None,
        prompts_per_step: Count = 16,
        stages: list[Stage] | None = None,
        max_prompt_tokens: Limit | None = None,
        order: Order = "shuffled",
        ordered_epochs: LimitOrZero = 0,
        ungraded_domains: list[str] | None = None,
        grader_workers: Limit | None = None,
        test: dict[str, Source] | None = None,
        limit_eval_prompts: bool = True,
    ) -> None:
        super().__init__()
        self.train, self.eval, self.stages = train or [], eval or {}, stages or []
        self.test, self.prompts_per_step = test or {}, prompts_per_step
        self.max_prompt_tokens, self.limit_eval_prompts = max_prompt_tokens, limit_eval_prompts
        self.order, self.ordered_epochs = order, ordered_epochs
        self.ungraded_domains = {keyword(domain) for domain in ungraded_domains or ()}
        self.grader_workers = grader_workers
        self.eval_sets: list[EvalSet] = []
        self.test_sets: list[EvalSet] = []
        self._stream: PromptStream | None = None
        self._check_settings()

    def setup(self, stage: str) -> None:
        """Load and check the rows, once. `fit` loads all, so that none can fail at its end."""
        if stage == "test" and not self.test:
            advice = "Give it a set, like {gsm8k: {source: gsm8k}}"
            raise UserError(f"data.test is empty, so there is nothing to test. {advice}")
        fresh: list[Rows] = []
        if stage == "fit" and self._stream is None:
            self._stream = self._load_stream()
            fresh += self._stream.sources
        if stage != "test" and not self.eval_sets:
            self.eval_sets = [_load_set(name, source) for name, source in self.eval.items()]
            fresh += [eval_set.rows for eval_set in self.eval_sets]
        if fresh:
            self._check_rows(fresh)
            trained = self._stream.sources if self._stream else []
            _warn_of(checks.find_repeats(trained, {s.name: s.rows for s in self.eval_sets}))
        if stage in ("fit", "test") and self.test and not self.test_sets:
            self.test_sets = [_load_set(name, source) for name, source in self.test.items()]
            self._check_rows([test_set.rows for test_set in self.test_sets])
            _warn_of(self._test_leaks())

    def teardown(self, stage: str) -> None:
        if "_graders" in vars(self):
            self._graders.close()
            del self._graders

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    @property
    def stream(self) -> PromptStream:
        if self._stream is None:
            raise RuntimeError('the training data is loaded by setup("fit")')
        return self._stream

    @property
    def max_eval_prompt_tokens(self) -> int | None:
        return self.max_prompt_tokens if self.limit_eval_prompts else None

    def train_dataloader(self) -> "_Batches":
        return _Batches(self)

    def val_dataloader(self) -> "_OneBatch":
        return _OneBatch([self.eval_sets] if self.eval_sets else [])

    def test_dataloader(self) -> "_OneBatch":
        return _OneBatch([self.test_sets] if self.test_sets else [])

    def predict_dataloader(self) -> DataLoader[Any]:
        rows: Any = [row for eval_set in self.eval_sets for row in eval_set.rows]
        # By name, since Lightning builds the loader again and passes batch_size itself.
        return DataLoader(rows, batch_size=self.prompts_per_step, collate_fn=list)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch

    def grade(
        self,
        rows: Sequence[Row],
        responses: Sequence[Response],
        training: bool,
        poll: Callable[[], None] | None = None,
    ) -> list[Grade]:
        """A grade for each response. It is `Grade()` for rows that are not graded.

        `poll` is called several times a second, and may raise to abandon the work.
        """
        skipped = self.ungraded_domains if training else ()
        rows = [replace(row, graders=()) if row.domain in skipped else row for row in rows]
        return self._graders.grade(rows, responses, poll)

    @cached_property
    def _graders(self) -> GraderPool:
        return GraderPool(self.grader_workers)

    @property
    def _trained(self) -> list[Source]:
        return [*self.train, *(source for stage in self.stages for source in stage.train)]

    def _check_settings(self) -> None:
        stage_names = [stage.name for stage in self.stages]
        require(
            "data",
            (not (self.train and self.stages), "give train or stages, not both (set `train: []`)"),
            (len(set(stage_names)) == len(stage_names), "each stage needs a name of its own"),
            *(
                # They become parts of metrics' and files' names.
                (_is_plain(name), f"the name {name!r} may hold only letters, digits and _ - + .")
                for name in [*self.eval, *self.test, *stage_names]
            ),
            (
                all(source.samples_per_prompt is None for source in self._trained),
                "a source's samples_per_prompt is for evaluation; set model.samples_per_prompt",
            ),
            (
                all(s.repeat is None for s in (*self.eval.values(), *self.test.values())),
                "repeat is for training; an evaluation set takes samples_per_prompt",
            ),
        )

    def _load_stream(self) -> PromptStream:
        if not (self.train or self.stages):
            raise UserError("data.train is empty; give it a source, like [{source: rows.jsonl}]")
        groups = [stage.train for stage in self.stages] or [self.train]
        # A source that several stages replay is read, and counted, once.
        distinct = {repr(source): source for group in groups for source in group}
        loaded = {key: load_rows(source, "train", warn=_warn) for key, source in distinct.items()}
        mixtures = [
            Mixture([loaded[repr(source)] for source in group], self.order, self.ordered_epochs)
            for group in groups
        ]
        stream = PromptStream(mixtures, self.prompts_per_step, self.stages, self.ungraded_domains)
        domains = {domain for rows in stream.sources for domain in rows.domains}
        for domain in sorted(self.ungraded_domains - domains):
            _warn(f"data.ungraded_domains: no training row has the domain {domain!r}")
        return stream

    def _check_rows(self, fresh: list[Rows]) -> None:
        if specs := [spec for rows in fresh for spec in rows.grader_specs]:
            self._graders.check(specs)
        _warn_of(note for rows in fresh for note in checks.check_gold(rows, self._graders))

    def _test_leaks(self) -> Iterator[str]:
        """`test` reads the other sources for this alone, so it goes on without a missing one."""
        seen = {
            "training": list(self._stream.sources) if self._stream else [],
            "validation": [eval_set.rows for eval_set in self.eval_sets],
        }
        roles = ("training", "train", self._trained), ("validation", "test", self.eval.values())
        for role, split, sources in roles:
            for source in () if seen[role] else sources:
                try:
                    seen[role].append(load_rows(source, split, warn=lambda _: None))
                except UserError as error:
                    yield f"The test sets were not compared with all the {role} data: {error}"
        yield from checks.find_leaks("test", {s.name: s.rows for s in self.test_sets}, seen)


class _Batches:
    """From the trainer's step to the end of that pass over the data."""

    def __init__(self, data: DataModule) -> None:
        self._data = data

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that the step is read at the first batch, after any checkpoint's.
        done = self._data.trainer.global_step if self._data.trainer else 0
        for step in count(done + 1):
            yield (batch := self._data.stream.batch(step))
            if batch.ends_epoch:
                return


class _OneBatch(UserList[list[EvalSet]]):
    """All sets at once. Lightning would take a plain list for several dataloaders."""


@rank_zero_only
def _warn_of(notes: Iterable[str]) -> None:
    """The other ranks never draw the notes, and so skip the work."""
    for note in notes:
        _warn(note)


def _load_set(name: str, given: Source) -> EvalSet:
    rows = load_rows(given, "test", warn=_warn)
    caps = [form.max_new_tokens for form in rows.formats.values()]
    longest = None if None in caps else max(cap or 0 for cap in caps)
    source = rows.source
    origin = f"{'held out of' if source.holdout else 'of'} {given.path or given.name}"
    origin += f", split {source.split}" if source.split else ""
    origin += f", where {source.where}" if source.where else ""
    origin += f", for at most {longest} new tokens" if longest else ""
    return EvalSet(name, rows, source.samples_per_prompt or 1, longest, rows.fingerprint, origin)


def _is_plain(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w+.-]*", name))
