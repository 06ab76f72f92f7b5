"""Keeps a second job out of a live run's folder, and never a later one out of a dead run's.

On one host the kernel's lock decides. Shared file systems may not pass a lock between nodes, or
may keep a crashed node's, so between hosts a heartbeat in the file decides.
"""

from __future__ import annotations

import fcntl
import json
import logging
import os
import socket
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from lit_difrl.errors import UserError

log = logging.getLogger(__name__)

NAME = ".lock"
BEAT_SECONDS = 1.0
SILENCE_SECONDS = 20.0
_LONG_DEAD_SECONDS = 600.0
"""More than the clocks of two nodes can be expected to differ by."""


class RunLock:
    """Held from construction until `release`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / NAME
        self._file = self._acquire()
        self._released = threading.Event()
        self._write(0)
        self._heart = threading.Thread(target=self._beat, name="run-lock", daemon=True)
        self._heart.start()

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        with suppress(OSError):
            if self._is_current(self._file):
                self._path.unlink()
        os.close(self._file)

    def _acquire(self) -> int:
        while True:
            file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                if self._take(file):
                    return file
            except BaseException:
                os.close(file)
                raise
            os.close(file)

    def _take(self, file: int) -> bool:
        """False if the file was replaced meanwhile, and must be opened again."""
        locked, owner = _try_lock(file), self._owner()
        if owner and (locked is None or owner.get("host") != socket.gethostname()):
            if self._is_beating(owner):
                self._refuse(owner)
            if locked is False and self._is_current(file):  # a dead node's: leave it behind
                self._path.unlink()
        elif locked is False:
            self._refuse(owner)
        return self._is_current(file)

    def _is_current(self, file: int) -> bool:
        try:
            return os.path.samestat(os.fstat(file), self._path.stat())
        except FileNotFoundError:
            return False

    def _owner(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _is_beating(self, owner: dict[str, Any]) -> bool:
        if time.time() - owner.get("time", 0) > _LONG_DEAD_SECONDS:
            return False
        message = "Waiting up to %.0f s, to see whether this folder's job on %s is still alive."
        log.info(message, SILENCE_SECONDS, owner.get("host"))
        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline and self._path.exists():
            time.sleep(BEAT_SECONDS / 4)
            if self._owner() not in (owner, {}):
                return True
        return False

    def _refuse(self, owner: dict[str, Any]) -> NoReturn:
        who = f" (process {owner.get('pid')} on {owner.get('host')})" if owner else ""
        raise UserError(
            f"Another fit{who} is running in {self._path.parent}. Stop it first, or choose "
            "another --trainer.default_root_dir."
        )

    def _beat(self) -> None:
        for number in count(1):
            if self._released.wait(BEAT_SECONDS):
                return
            self._write(number)

    def _write(self, beat: int) -> None:
        owner = {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
        with suppress(OSError):  # a full disk is reported by whatever needs the space
            os.pwrite(self._file, json.dumps(owner | {"beat": beat}).encode().ljust(512), 0)
            os.fsync(self._file)


def _try_lock(file: int) -> bool | None:
    """None: the file system has no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
