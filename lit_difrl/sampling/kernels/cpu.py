"""Builds and calls the C kernels. Each process compiles them for its own processor.

Every tensor must be contiguous, and fp32 or int64, but `attend` takes bf16 too. Shapes are those of
`paged_attention`, with T for the N * B tokens.
"""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

SOURCES = [str(Path(__file__).with_name(name)) for name in ("attention.c", "layer.c")]
UNROLL = 8
NATIVE = ["-march=native"] if platform.machine() == "x86_64" else []


def supports(keys: Tensor) -> bool:
    readable = keys.dtype in (torch.float32, torch.bfloat16)
    return keys.is_cpu and readable and keys.shape[-1] % UNROLL == 0


def build(head_size: int, flags: list[str]) -> ctypes.CDLL:
    # $CC may be a C++ compiler, or reorder arithmetic by default, which breaks `power_of_two`.
    options = ["-x", "c", "-O2", "-fno-fast-math", "-fno-strict-aliasing", "-shared", "-fPIC"]
    options += [f"-DSIZE={head_size}", f"-DUNROLL={UNROLL}", *flags, *SOURCES, "-lm"]
    # On NFS, a library that is loaded cannot be removed.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = str(Path(folder, "kernels.so"))
        try:
            command = [*shlex.split(os.environ.get("CC") or "cc"), *options, "-o", built]
            subprocess.run(command, check=True, capture_output=True, errors="replace")
        except subprocess.CalledProcessError as error:
            raise RuntimeError(error.stderr or str(error)) from error
        except (OSError, ValueError) as error:
            raise RuntimeError(f"{error}. It needs a C compiler, as `cc` or in $CC") from error
        try:
            return ctypes.CDLL(built)
        except OSError as error:
            raise RuntimeError(f"{error}. Is $TMPDIR a folder where programs may run?") from error


@cache
def library(head_size: int) -> ctypes.CDLL:
    # With GCC on Linux, OpenMP is the thread pool that torch has loaded. Clang often has none.
    if sys.platform == "linux":
        with suppress(RuntimeError):
            return build(head_size, [*NATIVE, "-fopenmp"])
    return build(head_size, [*NATIVE, "-fopenmp-simd"])


def _call(head_size: int, name: str, *arguments: Tensor | None | int | float) -> None:
    def converted(value: Tensor | None | int | float) -> object:
        if isinstance(value, Tensor):
            if not value.is_contiguous() or value.dtype not in (torch.float32, torch.int64):
                raise ValueError(f"{name} cannot read a {value.dtype} of strides {value.stride()}")
            return ctypes.c_void_p(value.data_ptr())
        if value is None:
            return None
        return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int64(value)

    getattr(library(head_size), name)(*map(converted, (*arguments, torch.get_num_threads())))


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    ends: Tensor,
    order: Tensor,
    scale: float,
) -> Tensor:
    """`paged_attention`."""
    exact = query.float()
    output = torch.empty_like(exact)
    (blocks, width), (tokens, heads, size) = tables.shape, query.shape
    _, key_heads, page_tokens, _ = keys.shape
    sizes = blocks, tokens // blocks, key_heads, heads // key_heads, page_tokens, width
    if in_bf16 := keys.dtype == torch.bfloat16:
        keys, values = keys.view(torch.int64), values.view(torch.int64)  # the kernel widens them
    tensors = output, exact, keys, values, tables, ends, order
    _call(size, "attend", *tensors, *sizes, in_bf16, float(scale))
    return output.to(query.dtype)


def norm(hidden: Tensor, weight: Tensor, epsilon: float, head_size: int) -> Tensor:
    """The RMS norm of [T, width]."""
    output = torch.empty_like(hidden)
    _call(head_size, "norm", output, hidden, weight, *hidden.shape, float(epsilon))
    return output


def gate(joined: Tensor, head_size: int) -> Tensor:
    """`silu(gate) * up`, from the two side by side."""
    output = joined.new_empty(len(joined), joined.shape[1] // 2)
    _call(head_size, "gate", output, joined, *output.shape)
    return output


def rotate_and_cache(
    joined: Tensor,
    norms: tuple[Tensor | None, Tensor | None],
    epsilon: float,
    rotation: tuple[Tensor, Tensor],
    pools: tuple[Tensor, Tensor],
    cells: tuple[Tensor, Tensor],
) -> Tensor:
    """The queries [T, H, D]. The keys and values are written to the cache.

    Args:
        joined: [T, (H + 2 K) * D], the queries, keys and values as they were projected.
        norms: The weights of the queries' and the keys' norms, in a model that has them.
        rotation: cos and sin, [1, T, D].
        pools: The layer's keys and values.
        cells: [T], each token's page and its place there.
    """
    (tokens, width), (_, key_heads, page_tokens, size) = joined.shape, pools[0].shape
    heads = width // size - 2 * key_heads
    if any(x.shape != (1, tokens, size) for x in rotation):
        raise ValueError(f"the rotary embedding must cover each head's {size} dimensions")
    query = joined.new_empty(tokens, heads, size)
    tensors = query, *pools, joined, *norms, *rotation, *cells
    _call(size, "rotate_and_cache", *tensors, tokens, heads, key_heads, page_tokens, float(epsilon))
    return query
