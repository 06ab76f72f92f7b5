"""The server's figures, for Prometheus."""

from __future__ import annotations

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lit_difrl.sampling import Engine
from lit_difrl.types import Trajectory


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="lit_difrl", registry=self.registry)
        gauge = partial(Gauge, namespace="lit_difrl", registry=self.registry)
        self.errors = counter("errors", "Requests that got an error.", ["status"])
        self.responses = counter("responses", "Finished responses.")
        self.dropped = counter("dropped_responses", "Responses that were given up midway.")
        self.prompt_tokens = counter("prompt_tokens", "In the prompts of finished responses.")
        self.tokens = counter("generated_tokens", "In finished responses.")
        self.forwards = counter("forwards", "That finished responses took part in, each its own.")
        self.tokens_per_forward = gauge("tokens_per_forward", "Over all finished responses.")
        self.running = gauge("running_responses", "Responses that are being decoded.")
        self.waiting = gauge("waiting_responses", "Responses in the queue.")
        self.used_pages = gauge("cache_pages_used", "Pages of the KV cache that hold tokens.")
        self.first_token = Histogram(
            "lit_difrl_first_token_seconds", "From queueing to first text.", registry=self.registry
        )
        self._tokens = self._forwards = 0

    def observe_response(self, trajectory: Trajectory) -> None:
        self.responses.inc()
        self.prompt_tokens.inc(len(trajectory.prompt_ids))
        self.tokens.inc(trajectory.length)
        self.forwards.inc(trajectory.forwards)
        self._tokens += trajectory.length
        self._forwards += trajectory.forwards
        self.tokens_per_forward.set(self._tokens / self._forwards)

    def observe_engine(self, engine: Engine) -> None:
        self.running.set(len(engine.sequences) - engine.waiting)
        self.waiting.set(engine.waiting)
        self.used_pages.set(engine.used_pages)
