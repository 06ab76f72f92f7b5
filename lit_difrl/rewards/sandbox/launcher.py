"""The clean interpreter that forks, watches and clears away each run."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import random
import signal
import sys
from multiprocessing.connection import Connection

from lit_difrl.errors import UserError
from lit_difrl.rewards.processes import adopt_orphans, kill_descendants
from lit_difrl.rewards.sandbox import harness
from lit_difrl.rewards.sandbox.confine import confine
from lit_difrl.rewards.sandbox.limits import Limits
from lit_difrl.rewards.sandbox.watch import watch

# These link to libraries that may lie outside the folders which generated code can read.
_PRELOADED = ("bz2", "decimal", "hashlib", "lzma", "sqlite3", "uuid", "zlib")


def main(descriptor: int) -> None:
    adopt_orphans()
    for name in (*_PRELOADED, *harness.COMMON_MODULES):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    with Connection(descriptor) as worker:
        try:
            folder, limits = _serve(worker)
        except (EOFError, ConnectionError):
            return
    # Only a fork gets here. It ends as any script does, after its threads and exit handlers.
    _become_run(folder, limits)


def _serve(worker: Connection) -> tuple[str, Limits]:
    while True:
        folder, limits, kind = worker.recv()
        if kind == "pytest" and not _preload_pytest():
            worker.send(UserError("these tests need pytest: pip install pytest"))
            continue
        gc.freeze()  # Or the fork's collections would copy every page.
        child = os.fork()
        if child == 0:
            return folder, limits
        try:
            ending = watch(child, folder, limits)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child, signal.SIGKILL)
            kill_descendants()
        worker.send(ending)


def _preload_pytest() -> bool:
    try:
        importlib.import_module("pytest")
    except ImportError:
        return False
    return True


def _become_run(folder: str, limits: Limits) -> None:
    os.setsid()
    os.chdir(folder)
    write = os.O_WRONLY | os.O_CREAT
    for target, (name, flags) in enumerate(
        [("stdin", os.O_RDONLY), ("stdout", write), ("stderr", write)]
    ):
        opened = os.open(name, flags, 0o600)
        os.dup2(opened, target)
        os.close(opened)
    reports = os.open("reports", write | os.O_APPEND, 0o600)
    with open("job") as file:
        job = json.load(file)
    os.unlink("job")
    os.chdir("work")
    os.environ["HOME"] = os.environ["TMPDIR"] = os.getcwd()
    sys.argv[:] = ["solution.py"]
    sys.dont_write_bytecode = True
    random.seed(0)
    for number in (signal.SIGXFSZ, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    confine(limits)
    os.write(reports, b"confined\n")
    harness.run(job, reports)
