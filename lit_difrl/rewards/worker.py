"""A grading process, and the supervisor that outlives it to clean up.

    pool --lifeline--> supervisor --fork--> worker --> whatever a grader starts
      `--------------- requests and replies ---^

The supervisor runs no grader, so it always notices the lifeline, a pipe, close: because the pool
wants the worker gone, or because the pool's process has died. It then kills every descendant and
removes their temporary files.
"""

from __future__ import annotations

import os
import signal
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from lit_difrl.errors import UserError
from lit_difrl.rewards.grading import Grader, build_grader, combine, run_grader
from lit_difrl.rewards.processes import adopt_orphans, kill_descendants, remove_tree

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


def main(channel: int, lifeline: int) -> NoReturn:
    """Exit with the number of the signal that ended the worker, or 0."""
    # A scheduler signals every process of a job, and the trainer still needs its graders then.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.set_inheritable(channel, False)
    adopt_orphans()
    scratch = tempfile.mkdtemp(prefix="lit-difrl-grader-")
    worker = os.fork()
    if worker == 0:
        os.close(lifeline)
        tempfile.tempdir = scratch
        _work(Connection(channel))
    os.close(channel)
    os.read(lifeline, 1)
    os.kill(worker, signal.SIGKILL)
    _, status = os.waitpid(worker, 0)
    kill_descendants()
    remove_tree(scratch)
    os._exit(os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0)


def _work(pool: Connection) -> NoReturn:
    graders: dict[str, Grader] = {}
    try:
        while True:
            _answer(pool, graders)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def _answer(pool: Connection, graders: dict[str, Grader]) -> None:
    """Reply to one request: with each spec as it starts, then with a `Grade` or a `UserError`."""
    specs, response, row = pool.recv()
    try:
        for spec in specs:
            if spec.key not in graders:
                graders[spec.key] = build_grader(spec)
    except UserError as error:
        pool.send(error)
        return
    specs = specs if row is not None else ()
    grades = []
    for spec in specs:
        pool.send(spec)
        # With no handler the kernel ends the process, even inside one endless C call.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, spec.cpu_seconds or 0)
        grades.append(run_grader(spec.name, graders[spec.key], response, row))
        signal.setitimer(signal.ITIMER_PROF, 0)
    sys.stdout.flush()
    pool.send(combine(specs, grades))
