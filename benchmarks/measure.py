"""What the benchmarks share: medians, the matmul rate, FLOP counts and peak memory."""

from __future__ import annotations

import argparse
import ctypes
import gc
import platform
import statistics
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch

Work = Callable[[], object]
CPU = torch.device("cpu")


def hardware(device: torch.device = CPU) -> str:
    """One line to print beside the figures."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor()
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def seconds(work: Work, device: torch.device = CPU) -> float:
    """The wall time of one call, with the device's queue drained on both sides."""
    _synchronize(device)
    start = time.perf_counter()
    work()
    _synchronize(device)
    return time.perf_counter() - start


def medians(
    works: Mapping[str, Work], repeats: int = 3, device: torch.device = CPU
) -> dict[str, float]:
    """Each work's median seconds. They take turns, so that a slow spell falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(repeats):
        for name, work in works.items():
            times[name].append(seconds(work, device))
            print(f"  {name}: {times[name][-1]:.2f} s", file=sys.stderr, flush=True)
    return {name: statistics.median(taken) for name, taken in times.items()}


def matmul_rate() -> float:
    """FLOPs a second of a large square product on the CPU, in the faster of torch's two libraries.

    Each is a median of nine. On AMD's processors, oneDNN can be twice as fast as `torch.mm`.
    """
    size = 2048
    left, right, out = torch.randn(3, size, size)
    works: list[Work] = [lambda: torch.mm(left, right, out=out)]
    if torch.backends.mkldnn.is_available():
        blocked = left.to_mkldnn(), right.to_mkldnn()
        works.append(lambda: torch.nn.functional.linear(*blocked))
    medians = [statistics.median([seconds(work) for _ in range(10)][1:]) for work in works]
    return 2 * size**3 / min(medians)


def forward_flops(model: Any, tokens: int, head_rows: int, attended: int) -> float:
    """The FLOPs of a transformers model's forward. A backward costs twice as many.

    Args:
        tokens: Run through the layers.
        head_rows: Run through the vocabulary head.
        attended: Pairs of a query and a key that it sees.
    """
    layers = model.model.layers
    weights = sum(weight.numel() for weight in layers.parameters() if weight.ndim == 2)
    attention = sum(layer.self_attn.q_proj.out_features for layer in layers)
    return 2.0 * (
        tokens * weights + head_rows * model.lm_head.weight.numel() + 2 * attended * attention
    )


def peak_memory(work: Work, device: torch.device = CPU, every: float = 0.002) -> int:
    """The most bytes that a call holds beyond those held before it.

    On a CPU this is the process's resident memory, sampled `every` so many seconds by a thread.
    At the default rate, that slows a call of many small operations too much to time it.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before

    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(every):
            resident.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return int(max(resident) - resident[0])


def seconds_and_memory(work: Work, device: torch.device = CPU) -> tuple[float, int]:
    """`seconds` and `peak_memory` of one call. On a CPU, a peak of under 50 ms may go unseen."""
    taken: list[float] = []
    peak = peak_memory(lambda: taken.append(seconds(work, device)), device, every=0.05)
    return taken[0], peak


def positive(text: str) -> int:
    """An argparse type."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
