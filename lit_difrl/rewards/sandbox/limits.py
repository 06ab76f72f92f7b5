"""What one run of generated code may use."""

from dataclasses import dataclass

MB = 2**20


@dataclass(frozen=True)
class RunLimits:
    seconds: float
    """CPU time for each test, over all processes. It may wait for as long again."""
    memory_mb: int
    output_mb: int
    """For each of standard output, standard error, and its folder."""
    steps: int = 1
    """How many times `seconds` the whole run may take."""
    processes: int = 32
    files: int = 1000
