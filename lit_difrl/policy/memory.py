"""Recognising and recovering from a failed allocation."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lit_difrl.errors import UserError

_TO_SAMPLE = (
    "Sampling needs a whole model on each device: lower model.engine.cache_gb, or set the "
    "objective's `offload` to move its teacher or reference out of the way"
)
_TO_UPDATE = (
    "Lower model.update.micro_batch_tokens, or hold less on each device with `--config lora`, "
    "`--config deepspeed_zero3` or `--config deepspeed_offload`"
)
_ADVICE = {"rollout": _TO_SAMPLE, "evaluate": _TO_SAMPLE, "update": _TO_UPDATE}


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        "can't allocate memory" in str(error)
    )


@contextmanager
def advising_on_memory(phase: str) -> Iterator[None]:
    """Name the settings to change when memory runs out where no retry can help."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if phase in _ADVICE and is_out_of_memory(error):
            raise UserError(f"out of memory in the {phase} phase. {_ADVICE[phase]}") from error
        raise


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
