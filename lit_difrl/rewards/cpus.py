"""How many grading processes a rank may run."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path

MAX_DEFAULT_WORKERS = 32


def usable_cpus() -> int:
    """Those that this process may run on, within its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cpus or 1, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cpus or 1


def workers_per_rank(cpus: int, environment: Mapping[str, str]) -> int:
    """The job's CPUs on this node, over the ranks that share them."""

    def count(variable: str, default: int = 1) -> int:
        value = environment.get(variable, "")
        return max(1, int(value)) if value.isdecimal() else default

    if "LOCAL_WORLD_SIZE" in environment:  # torchrun, or DeepSpeed
        share = cpus // count("LOCAL_WORLD_SIZE")
    elif (tasks := count("SLURM_NTASKS_PER_NODE")) > 1:
        # Slurm may have bound this rank to its own share already.
        share = min(cpus, count("SLURM_CPUS_ON_NODE", default=cpus) // tasks)
    else:  # Lightning's own launcher, on one node
        share = cpus // count("WORLD_SIZE")
    return max(1, min(share, MAX_DEFAULT_WORKERS))
