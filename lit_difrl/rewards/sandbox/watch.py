"""Holding a run to the limits that span all of its processes."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import time
from typing import NamedTuple

import psutil

from lit_difrl.rewards.sandbox.limits import MB, RunLimits

_CHECK_SECONDS = 0.1
_POLL_SECONDS = 0.002
_WALL_PER_CPU_SECOND = 60
"""A last resort, for systems that do not tell a waiting process from a starved one."""
_ACTIVE = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


class _Usage(NamedTuple):
    seconds: float
    memory: int
    processes: int
    active: bool
    """Whether any thread is running, or would be if the node had a CPU to spare."""


def watch(child: int, folder: str, limits: RunLimits) -> tuple[bool, bool, float]:
    """Wait for the run to end or pass a limit. Returns (clean exit, timed out, CPU seconds)."""
    try:
        descriptor = os.pidfd_open(child)  # It is readable once the child ends.
    except (AttributeError, OSError):  # Not every system offers one.
        return _watch(child, folder, limits, [])
    try:
        return _watch(child, folder, limits, [descriptor])
    finally:
        os.close(descriptor)


def _watch(
    child: int, folder: str, limits: RunLimits, ending: list[int]
) -> tuple[bool, bool, float]:
    checked = test_began = time.monotonic()
    reported, cpu_before, waited = 0, 0.0, 0.0
    steps_left = limits.steps
    while True:
        select.select(ending, [], [], _CHECK_SECONDS if ending else _POLL_SECONDS)
        ended, status, used = os.wait4(child, os.WNOHANG)
        if ended:
            return status == 0, False, used.ru_utime + used.ru_stime
        now = time.monotonic()
        if now - checked < _CHECK_SECONDS:
            continue
        usage = _usage()
        # Capped, since the whole job may have been suspended in between.
        waited += 0 if usage.active else min(now - checked, 2 * _CHECK_SECONDS)
        checked = now
        size = _size(os.path.join(folder, "reports"))
        if size != reported and steps_left:  # A new test has begun.
            steps_left -= 1
            reported, cpu_before, waited, test_began = size, usage.seconds, 0.0, now
        if (
            max(usage.seconds - cpu_before, waited) > limits.seconds
            or now - test_began > _WALL_PER_CPU_SECOND * max(limits.seconds, 1)
            or usage.seconds > limits.seconds * limits.steps
        ):
            return False, True, usage.seconds
        if (
            usage.memory > limits.memory_mb * MB
            or usage.processes > limits.processes
            or _too_much_on_disk(os.path.join(folder, "work"), limits)
        ):
            return False, False, usage.seconds


def _usage() -> _Usage:
    seconds, memory, active = 0.0, 0, False
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
            memory += process.memory_info().rss
            active = active or _is_active(process)
    return _Usage(seconds, memory, len(processes), active)


def _is_active(process: psutil.Process) -> bool:
    threads = process.threads() if psutil.LINUX else []
    return any(
        each.status() in _ACTIVE
        for each in itertools.chain([process], (psutil.Process(thread.id) for thread in threads))
    )


def _too_much_on_disk(folder: str, limits: RunLimits) -> bool:
    count, total, unread = 0, 0, [folder]
    while unread:
        with contextlib.suppress(OSError), os.scandir(unread.pop()) as entries:
            for entry in entries:
                count += 1
                total += _size(entry.path)
                if count > limits.files or total > limits.output_mb * MB:
                    return True
                if entry.is_dir(follow_symlinks=False):
                    unread.append(entry.path)
    return False


def _size(path: str) -> int:
    try:
        return os.lstat(path).st_size
    except OSError:
        return 0
