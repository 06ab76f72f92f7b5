"""Recognising and recovering from a failed allocation."""

import gc

import torch


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        "can't allocate memory" in str(error)
    )


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
