"""One engine for all clients: requests join and leave between its rounds."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

from lit_difrl.errors import UserError
from lit_difrl.sampling import Engine, Request
from lit_difrl.serving.limits import ApiError
from lit_difrl.serving.metrics import Metrics
from lit_difrl.serving.text import Piece, TextStream
from lit_difrl.types import Trajectory

log = logging.getLogger(__name__)

_TURNS_TO_SEND = 3


class Delta(NamedTuple):
    """What a round added to one of a job's responses."""

    choice: int
    pieces: list[Piece]
    trajectory: Trajectory | None
    """With the last."""


@dataclass(eq=False)
class HttpJob:
    """The responses to one HTTP request."""

    requests: list[Request]
    arrived: float = field(default_factory=time.monotonic)
    admitted: asyncio.Future[None] = field(default_factory=asyncio.Future)
    events: asyncio.Queue[Delta | ApiError] = field(default_factory=asyncio.Queue)
    finished: dict[int, Trajectory] = field(default_factory=dict)
    """By choice, those whose last delta has been read."""

    async def deltas(self) -> AsyncIterator[Delta]:
        while len(self.finished) < len(self.requests):
            if isinstance(event := await self.events.get(), ApiError):
                raise event
            if event.trajectory:
                self.finished[event.choice] = event.trajectory
            yield event


@dataclass
class _Choice:
    job: HttpJob
    index: int
    text: TextStream
    begun: bool = False


class Batcher:
    """A round runs in a thread, and all else on the event loop between rounds, with no lock."""

    def __init__(self, engine: Engine, queue: int) -> None:
        self.engine, self.capacity = engine, engine.config.max_active + queue
        self.metrics = Metrics()
        self._arriving: list[HttpJob] = []
        self._leaving: set[HttpJob] = set()
        self._choices: dict[int, _Choice] = {}
        """By the engine's ids."""
        self._wanted = asyncio.Event()

    def submit(self, requests: list[Request]) -> HttpJob:
        held = len(self._choices) + sum(len(job.requests) for job in self._arriving)
        if held + len(requests) > self.capacity:
            message = f"The server holds {held} responses, and takes {self.capacity}. Try again."
            raise ApiError(429, message, code="queue_full")
        self._arriving.append(job := HttpJob(requests))
        self._wanted.set()
        return job

    def close(self, job: HttpJob) -> None:
        """Free the places of whatever is unfinished."""
        self._leaving.add(job)
        self._wanted.set()

    async def run(self, thread: Executor) -> None:
        while await self._wanted.wait():
            try:
                self._admit()
                step = asyncio.get_running_loop().run_in_executor(thread, self.engine.step)
                self._deliver(await step)
            except Exception as error:  # the server outlives the requests of a failed round
                log.exception("A round failed, and so did its %d responses.", len(self._choices))
                cause = str(error) if isinstance(error, UserError) else "see the server's log"
                for job in {choice.job for choice in self._choices.values()}:
                    job.events.put_nowait(ApiError(500, f"Decoding failed: {cause}"))
                    self._leaving.add(job)
            self.metrics.observe_engine(self.engine)
            # Send the text first: during a round, that would fight the engine for the GIL.
            for _ in range(_TURNS_TO_SEND):
                await asyncio.sleep(0)
            if not (self._choices or self._arriving or self._leaving):
                self._wanted.clear()

    def _admit(self) -> None:
        tokenizer = self.engine.policy.tokenizer
        while self._arriving:
            job = self._arriving.pop(0)
            try:
                for index, request in enumerate(job.requests):
                    text = TextStream(tokenizer, request.decoding.stop)
                    self._choices[self.engine.add(request)] = _Choice(job, index, text)
            except Exception as error:
                self._leaving.add(job)
                job.admitted.set_exception(error)
            else:
                job.admitted.set_result(None)
        if left := [id for id, choice in self._choices.items() if choice.job in self._leaving]:
            self.engine.abort(*left)
            self.metrics.dropped.inc(len(left))
            self._choices = {id: x for id, x in self._choices.items() if x.job not in self._leaving}
        self._leaving.clear()

    def _deliver(self, finished: dict[int, Trajectory]) -> None:
        # Finished blocks only: a preempted sequence decodes its current block again.
        for sequence in self.engine.sequences:
            choice = self._choices[sequence.id]
            if pieces := choice.text.extend(sequence.token_ids, sequence.logprobs):
                self._send(choice, pieces, None)
        for id, trajectory in finished.items():
            self._send(self._choices[id], self._choices[id].text.finish(trajectory), trajectory)
            self.metrics.observe_response(trajectory)
            del self._choices[id]

    def _send(self, choice: _Choice, pieces: list[Piece], trajectory: Trajectory | None) -> None:
        if not choice.begun:
            self.metrics.first_token.observe(time.monotonic() - choice.job.arrived)
        choice.begun = True
        choice.job.events.put_nowait(Delta(choice.index, pieces, trajectory))
