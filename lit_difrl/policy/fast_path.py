"""Giving up on a compiled or captured path that this machine cannot run."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch._dynamo.exc import FailOnRecompileLimitHit

from lit_difrl.policy.memory import is_out_of_memory

T = TypeVar("T")


@dataclass
class FastPath:
    """Tried until it fails once. Then it warns, and the plain path serves from there on."""

    name: str
    failed: bool = False

    def run(self, fast: Callable[[], T], plain: Callable[[], T]) -> T:
        if not self.failed:
            try:
                return fast()
            except (RuntimeError, FailOnRecompileLimitHit) as error:
                if is_out_of_memory(error):
                    raise
                self.failed = True
                cause = str(error).strip().partition("\n\n")[0]
                warnings.warn(
                    f"{self.name} failed, so a slower path is used: {cause}", stacklevel=2
                )
        return plain()
