"""How many grading processes a rank may run."""

from __future__ import annotations

from collections.abc import Mapping

MAX_DEFAULT_WORKERS = 32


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
