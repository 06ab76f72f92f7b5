"""Keeps each response of `validate` as it finishes, so that an interrupted run can go on."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from lit_difrl.errors import UserError
from lit_difrl.policy import Policy
from lit_difrl.runs.files import (
    JOURNALS,
    RESULTS_JSON,
    SAMPLE_VERSION,
    VALIDATION_SAMPLES,
    write_whole,
)
from lit_difrl.runs.samples import Line, json_line, read_lines, sample_record
from lit_difrl.training.ranks import Ranks
from lit_difrl.types import Sample, Trajectory

log = logging.getLogger(__name__)

Place = tuple[str, str, int, int]
"""The set, decoding, slot and index of a response."""


@dataclass(frozen=True)
class Finished:
    """A response, and when it came."""

    trajectory: Trajectory
    clock: float | None
    """The seconds that its decoding had been sampled for, earlier attempts included. So the latest
    clock is the whole time, on any number of ranks. None in a journal from before clocks."""


class Journal:
    """A folder that is named after everything that decides its responses.

    So other weights, data or settings never meet these rows. Rows are kept ungraded, because a
    grader's code can change unseen. Each rank appends to a file of its own.
    """

    folder: Path

    def __init__(self, root: Path) -> None:
        self._root = root

    def open(self, policy: Policy, settings: Any, ranks: Ranks) -> dict[Place, Finished]:
        """Choose the folder, and give what earlier attempts finished. All ranks must call this."""
        name = ""
        found: dict[Place, Finished] = {}
        if ranks.rank == 0:
            name = _fingerprint(policy, settings)
            for path in sorted((self._root / name).glob(JOURNALS)):
                found.update(_read(path))
            if found:
                log.info("Picking up after %d responses in %s", len(found), self._root / name)
        name, found = ranks.gather((name, found))[0]
        self.folder, self._tokenizer = self._root / name, policy.tokenizer
        self._path = self.folder / JOURNALS.replace("*", str(ranks.rank))
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            _cut_torn_line(self._path)
        return found

    def add(self, set_name: str, decoding: str, sample: Sample, clock: float) -> None:
        record = {"set": set_name, "decoding": decoding} | sample_record(sample, self._tokenizer)
        with self._writing(), self._path.open("a") as file:
            file.write(
                json_line(record | {"trajectory": asdict(sample.trajectory), "clock": clock})
            )

    def finish(self, samples: Mapping[str, Iterable[Line]], **results: Any) -> None:
        """Write each model's graded samples and the results, which replace the journal."""
        with self._writing():
            for model, lines in samples.items():
                write_whole(self.folder / VALIDATION_SAMPLES[model], map(json_line, lines))
            RESULTS_JSON.write(self.folder, **results)
        for path in self.folder.glob(JOURNALS):
            path.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"cannot write to {self.folder}: {error.strerror}. Mend that and run the same "
                "command to go on, or choose another folder with --trainer.default_root_dir"
            ) from None


def _fingerprint(policy: Policy, settings: Any) -> str:
    tokenizer, config = policy.tokenizer, policy.model.config.to_diff_dict()
    config.pop("_name_or_path", None)
    described = [SAMPLE_VERSION, settings, config, policy.mask_id, policy.stop_ids]
    described += [tokenizer.get_vocab(), tokenizer.chat_template]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode())
    for _, weight in policy.whole_weights():
        digest.update(weight.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]


def _read(path: Path) -> Iterator[tuple[Place, Finished]]:
    for line in read_lines(path):
        with suppress(ValueError, KeyError, TypeError):  # A damaged row is sampled again.
            place = line["set"], line["decoding"], line["slot"], line["index"]
            clock = float(line["clock"]) if "clock" in line else None
            yield place, Finished(Trajectory(**line["trajectory"]), clock)


def _cut_torn_line(path: Path) -> None:
    """Create the file, or drop the half-written line that a kill left at its end."""
    path.touch()
    with path.open("rb") as file:
        whole = sum(len(line) for line in file if line.endswith(b"\n"))
    os.truncate(path, whole)
