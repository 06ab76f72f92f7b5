"""Builds and calls cpu.c. Each process compiles it for its own processor, and keeps no file."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

SOURCE = Path(__file__).with_suffix(".c")
UNROLL = 8


def supports(query: Tensor) -> bool:
    return query.is_cpu and query.dtype == torch.float32 and query.shape[-1] % UNROLL == 0


def machine_flags() -> list[str]:
    native = ["-march=native"] if platform.machine() == "x86_64" else []
    # On Linux this is the thread pool that torch has loaded. Apple's compiler has no OpenMP.
    return native + (["-fopenmp"] if sys.platform == "linux" else [])


def build(flags: list[str]) -> Callable[..., None]:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "attention.so"))
        options = ["-O2", "-shared", "-fPIC", f"-DUNROLL={UNROLL}", *flags]
        try:
            command = [*compiler, *options, str(SOURCE), "-o", library]
            subprocess.run(command, check=True, capture_output=True, errors="replace")
            function = ctypes.CDLL(library).attend
        except subprocess.CalledProcessError as error:
            raise RuntimeError(error.stderr or str(error)) from error
        except OSError as error:
            raise RuntimeError(f"{error}. It needs a C compiler, as `cc` or in $CC") from error
    function.argtypes = [ctypes.c_void_p] * 7 + [ctypes.c_int64] * 8 + [ctypes.c_float]
    function.restype = None
    return function


@cache
def kernel() -> Callable[..., None]:
    return build(machine_flags())


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    ends: Tensor,
    order: Tensor,
    scale: float,
) -> Tensor:
    """`paged_attention`, for contiguous fp32 and int64 tensors."""
    output = torch.empty_like(query)
    (blocks, width), (tokens, heads, size) = tables.shape, query.shape
    _, key_heads, page_tokens, _ = keys.shape
    kernel()(
        *(x.data_ptr() for x in (output, query, keys, values, tables, ends, order)),
        *(blocks, tokens // blocks, key_heads, heads // key_heads, size, page_tokens, width),
        torch.get_num_threads(),
        scale,
    )
    return output
