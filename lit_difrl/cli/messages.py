"""What `fit` and `validate` print: our own messages, and only those of Lightning's that apply."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from lit_difrl.display.text import printable

_NOT_APPLICABLE = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"`torch.distributed.\w+` is deprecated",  # in DeepSpeed's calls
    r"The `srun` command is available on your system",
    r"Found \d+ module\(s\) in eval mode",
    r"Total length of `_OneBatch` across ranks is zero",  # a run with no evaluation set
)


@contextmanager
def plain_messages() -> Iterator[None]:
    ours, handler = logging.getLogger("lit_difrl"), _Handler()
    levels = {
        "lit_difrl": logging.INFO,
        "lightning.pytorch": logging.WARNING,
        "lightning.pytorch.profilers": logging.INFO,  # their reports are logged
        "lightning.fabric": logging.WARNING,
    }
    with ExitStack() as stack:
        for name, level in levels.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        ours.addHandler(handler)
        stack.callback(ours.removeHandler, handler)
        stack.enter_context(warnings.catch_warnings())
        for message in _NOT_APPLICABLE:
            warnings.filterwarnings("ignore", message)
        for stream in (sys.stdout, sys.stderr):
            stack.callback(_drop_unwritten, stream)
        stack.enter_context(redirect_stdout(_BestEffort(sys.stdout)))  # type: ignore[type-var]
        stack.enter_context(redirect_stderr(_BestEffort(sys.stderr)))  # type: ignore[type-var]
        yield


def _drop_unwritten(stream: TextIO) -> None:
    """Or Python's own flush at exit would fail a job that has done its work."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the live display replaces it.
        print(printable(self.format(record)), file=sys.stderr, flush=True)


class _BestEffort:
    """A stream that drops what it cannot write: a full disk or a closed pipe ends no run."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
