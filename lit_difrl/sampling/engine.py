"""The sampling engine: requests in, trajectories out."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import psutil
import torch

from lit_difrl.errors import UserError
from lit_difrl.memory import is_out_of_memory, release_memory
from lit_difrl.policy import Policy
from lit_difrl.sampling.cache import PagedCache, head_shape
from lit_difrl.sampling.config import Decoding, EngineConfig
from lit_difrl.sampling.decoder import Decoder
from lit_difrl.sampling.scheduler import Scheduler
from lit_difrl.sampling.sequence import Request, Sequence, whole_blocks
from lit_difrl.sampling.step import CapturedStep, Step
from lit_difrl.types import Trajectory

Observer = Callable[[dict[int, list[int | None]]], None]
"""Gets each active request's response so far, by index, with None where it is still masked."""


@dataclass
class Engine:
    """Samples from a policy whose weights are whole. It makes no collective call."""

    policy: Policy
    config: EngineConfig = field(default_factory=EngineConfig)
    poll: Callable[[], None] | None = None
    """Called before every round. It may raise to abandon the work."""
    page_tokens: int = 64
    """The tokens in a page of the cache."""
    static_shapes: bool = False
    """Pad each round to a few fixed shapes, even without the CUDA graphs that need them."""
    forward_tokens: int = 0
    """The tokens that rounds have run through the model so far."""

    def fits(self, request: Request, decoding: Decoding) -> bool:
        """Whether the prompt and its longest response fit in the model's context."""
        return self._longest(request, decoding) <= self.policy.context

    def generate(
        self, requests: list[Request], decoding: Decoding, on_round: Observer | None = None
    ) -> list[Trajectory]:
        """A trajectory for each request, in order."""
        finished = dict(self.stream(requests, decoding, on_round))
        return [finished[index] for index in range(len(requests))]

    def stream(
        self, requests: list[Request], decoding: Decoding, on_round: Observer | None = None
    ) -> Iterator[tuple[int, Trajectory]]:
        """Each request's index and trajectory, as soon as it is finished."""
        self._check(requests, decoding)
        left, shrink = dict(enumerate(requests)), 1
        scheduler: Scheduler | None
        while left:
            try:
                scheduler = self._start(left, decoding, shrink)
                while left:
                    for index, trajectory in self._round(scheduler, on_round):
                        del left[index]
                        yield index, trajectory
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self._slots(len(left), shrink) == 1:
                    raise UserError(
                        "out of memory while sampling one sequence at a time. "
                        "Lower max_new_tokens or model.engine.cache_gb"
                    ) from error
                shrink *= 2
                slots = self._slots(len(left), shrink)
                warnings.warn(f"out of memory; sampling {slots} sequences at a time", stacklevel=2)
            if left:
                scheduler = None
                release_memory()

    @torch.no_grad()
    def _round(
        self, scheduler: Scheduler, on_round: Observer | None
    ) -> list[tuple[int, Trajectory]]:
        if self.poll:
            self.poll()
        decoder = scheduler.decoder
        with torch.autocast(self.policy.device.type, enabled=False):
            scheduler.admit()
            active = np.fromiter(scheduler.active, np.int64)
            self.forward_tokens += decoder.size * int(len(active) + decoder.uncached[active].sum())
            decoder.denoise(active)
        if on_round:
            on_round(_responses_so_far(scheduler))
        return scheduler.collect()

    def _longest(self, request: Request, decoding: Decoding) -> int:
        tokens = len(request.prompt_ids) + request.limit(decoding.max_new_tokens)
        return whole_blocks(tokens, decoding.block_size or self.policy.block_size)

    def _check(self, requests: list[Request], decoding: Decoding) -> None:
        decoding.check("decoding", self.policy.block_size)
        vocabulary = self.policy.model.config.vocab_size
        for request in requests:
            if not request.prompt_ids:
                raise UserError("a prompt is empty; it needs at least one token")
            for token in (min(request.prompt_ids), max(request.prompt_ids)):
                if not 0 <= token < vocabulary:
                    raise UserError(
                        f"a prompt has the token id {token}, outside the model's {vocabulary}. "
                        "Encode it with the model's own tokenizer"
                    )
            if request.max_new_tokens is not None and request.max_new_tokens < 1:
                raise UserError("a request's max_new_tokens must be at least 1, or None")
            if not self.fits(request, decoding):
                raise UserError(
                    f"a prompt of {len(request.prompt_ids)} tokens and max_new_tokens "
                    f"{decoding.max_new_tokens} exceed the model's context of {self.policy.context}"
                )

    def _slots(self, requests: int, shrink: int) -> int:
        return max(1, min(requests, self.config.max_active) // shrink)

    def _start(self, requests: dict[int, Request], decoding: Decoding, shrink: int) -> Scheduler:
        policy, config = self.policy, self.config
        model, device = policy.model.config, policy.device
        on_gpu, slots = device.type == "cuda", self._slots(len(requests), shrink)
        page = self.page_tokens
        lengths = sorted((self._longest(r, decoding) for r in requests.values()), reverse=True)
        needs = [-(-length // page) for length in lengths[:slots]]

        heads, size = head_shape(model)
        page_bytes = 2 * model.num_hidden_layers * heads * size * page * policy.dtype.itemsize
        budget = config.cache_gb * 2**30 if config.cache_gb else _free_bytes(device) / 2
        if budget < needs[0] * page_bytes:
            raise UserError(
                f"the KV cache's {budget / 2**30:.3g} GB cannot hold one sequence of {lengths[0]} "
                "tokens. Raise model.engine.cache_gb or lower max_new_tokens"
            )
        pages = max(needs[0], min(sum(needs) + slots, int(budget / page_bytes / shrink)))
        cache = PagedCache(model, pages, page, slots, lengths[0], policy.dtype, device)

        captured = on_gpu and config.cuda_graphs
        step = (CapturedStep if captured else Step)(policy, decoding, cache, slots)
        decoder = Decoder(step, slots, static=captured or self.static_shapes)
        sequences = [Sequence(i, r, r.limit(decoding.max_new_tokens)) for i, r in requests.items()]
        return Scheduler(sequences, decoder, config.prefill_tokens // shrink)


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _responses_so_far(scheduler: Scheduler) -> dict[int, list[int | None]]:
    decoder, responses = scheduler.decoder, {}
    for slot, sequence in scheduler.active.items():
        places = zip(decoder.tokens[slot].tolist(), decoder.masked[slot], strict=True)
        block = [None if masked else token for token, masked in places]
        given = max(0, len(sequence.request.prompt_ids) - int(decoder.start[slot]))
        responses[sequence.index] = [*sequence.token_ids, *block[given:]]
    return responses
