"""The clean interpreter that forks, watches and clears away each run."""

from __future__ import annotations

import contextlib
import gc
import importlib
import marshal
import os
import random
import signal
import sys
from multiprocessing.connection import Connection

from lit_difrl.errors import UserError
from lit_difrl.rewards.processes import adopt_orphans, kill_descendants
from lit_difrl.rewards.sandbox import confine, harness, tester
from lit_difrl.rewards.sandbox.watch import watch

# These link to libraries that may lie outside the folders which generated code can read.
_PRELOADED = ("bz2", "decimal", "hashlib", "lzma", "sqlite3", "uuid", "zlib")
_TESTED = ("asserts", "pytest")
"""The kinds whose tests are code, and so get a process of their own."""


def main(descriptor: int) -> None:
    adopt_orphans()
    for name in _PRELOADED:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    confine.prepare()
    sys.argv[:] = ["solution.py"]
    sys.dont_write_bytecode = True
    with Connection(descriptor) as worker:
        try:
            run = _serve(worker)
        except (EOFError, ConnectionError):
            return
    # Only a fork gets here. It ends as any script does, after its threads and exit handlers.
    _become_run(*run)


def _serve(worker: Connection) -> tuple[str, confine.Resources, str]:
    """What can be is done before the fork, where each page that it touches must be copied."""
    while True:
        folder, limits, kind = worker.recv()
        if kind == "pytest":
            try:
                importlib.import_module("pytest")
            except ImportError:
                worker.send(UserError("these tests need pytest: pip install pytest"))
                continue
        if kind not in _TESTED:
            harness.contest_names()  # Once, and not in every fork.
        resources = confine.resource_limits(limits)
        gc.freeze()  # Or the fork's collections would copy every page.
        child = os.fork()
        if child == 0:
            return folder, resources, kind
        try:
            ending = watch(child, folder, limits)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child, signal.SIGKILL)
            kill_descendants()
        worker.send(ending)


def _become_run(folder: str, resources: confine.Resources, kind: str) -> None:
    os.setsid()
    os.chdir(folder)
    write = os.O_WRONLY | os.O_CREAT
    for target, (name, flags) in enumerate(
        [("stdin", os.O_RDONLY), ("stdout", write), ("stderr", write)]
    ):
        opened = os.open(name, flags, 0o600)
        os.dup2(opened, target)
        os.close(opened)
    os.chdir("work")
    os.environ["HOME"] = os.environ["TMPDIR"] = os.getcwd()
    for number in (signal.SIGXFSZ, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    confine.limit(resources)
    rules = confine.file_rules(".")
    # Before the job is read, so that the program's memory never holds the tests.
    pipes = _fork_program(rules) if kind in _TESTED else None
    reports = os.open("../reports", write | os.O_APPEND, 0o600)
    with open("../job", "rb") as file:
        job = marshal.loads(file.read())
    os.unlink("../job")
    # pytest needs a file of tests, in a folder that the program cannot reach.
    confine.isolate(confine.file_rules("..") if kind == "pytest" else rules)
    random.seed(0)
    os.write(reports, b"confined\n")
    if pipes:
        tester.run(job, reports, *pipes)
    harness.run(job, reports)


def _fork_program(rules: int | None) -> tuple[int, int]:
    """Start the program's process. Returns the pipes to read from it and to write to it."""
    (their_reader, writer), (reader, their_writer) = os.pipe(), os.pipe()
    is_program = os.fork() == 0
    for unused in (reader, writer) if is_program else (their_reader, their_writer):
        os.close(unused)
    if is_program:
        confine.isolate(rules)
        random.seed(0)
        harness.ProgramChannel(their_reader, their_writer).serve()
    return reader, writer
