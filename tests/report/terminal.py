"""A real pseudo-terminal in place of this process's stdout and stderr."""

import logging
import os
import pty
import re
import threading
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress

import pytest

from lit_difrl.callbacks import StepCallback

_received = bytearray()
_CODE = r"\x1b\[[?\d;]*[A-Za-z]"


@contextmanager
def terminal():
    _received.clear()
    ours, theirs = pty.openpty()

    def drain():
        with suppress(OSError):  # Linux reports the other end's closing as an error
            while data := os.read(ours, 65536):
                _received.extend(data)

    reader = threading.Thread(target=drain)
    reader.start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"TERM": "xterm", "COLUMNS": "100", "LINES": "40"}.items():
            patch.setenv(name, value)
        try:
            with open(theirs, "w", buffering=1, encoding="utf-8") as stream:  # noqa: SIM117
                with redirect_stdout(stream), redirect_stderr(stream):
                    yield
        finally:
            reader.join()
            os.close(ours)


def received():
    return _received.decode(errors="replace")


def ever_shown():
    return re.sub(_CODE, "", received())


def left_on_screen():
    """The lines that remain once the moves and erasures of a live display are carried out."""
    lines, row = [""], 0
    for part in re.split(f"({_CODE}|\r|\n)", received()):
        if part == "\n":
            row += 1
            lines += [""] * (row == len(lines))
        elif part == "\x1b[1A":
            row -= 1
        elif part == "\x1b[2K":
            lines[row] = ""
        elif not re.fullmatch(f"{_CODE}|\r", part):
            lines[row] += part
    return "\n".join(lines).rstrip()


def cursor_is_visible():
    return received().rfind("\x1b[?25h") > received().rfind("\x1b[?25l") >= 0


class HoldUntilShown(StepCallback):
    """Holds the second step's update until the display has drawn it, then warns."""

    def on_update_end(self, trainer, module, update):
        if trainer.global_step == 1 and update.index == 0:
            deadline = time.monotonic() + 30
            while not re.search("updating .* step 1/", ever_shown()):
                assert time.monotonic() < deadline, ever_shown()
                time.sleep(0.02)
            logging.getLogger("lit_difrl").warning("A warning in mid-step.")
