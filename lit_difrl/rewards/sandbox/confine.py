"""What a process gives up, for good, before it runs generated code. None of it needs privileges."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import resource
import struct
import sys

from lit_difrl.rewards.sandbox import seccomp
from lit_difrl.rewards.sandbox.limits import MB, RunLimits

_LIBC = ctypes.CDLL(None)
_PR_GET_SECCOMP, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 21, 22, 38
_SPARE_THREADS = 1024
_ANY_PID = 0x7ABCDEF1

# linux/landlock.h
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_RIGHTS_BY_VERSION = {1: (1 << 13) - 1, 2: (1 << 14) - 1, 3: (1 << 15) - 1}

Resources = dict[int, tuple[int, int]]
"""The soft and the hard limit of each."""


def limit(resources: Resources) -> None:
    """The restrictions that a later fork can simply inherit."""
    for kind, values in resources.items():
        with contextlib.suppress(ValueError, OSError):  # macOS refuses some.
            resource.setrlimit(kind, values)
    if sys.platform == "linux":
        _prctl(_PR_SET_NO_NEW_PRIVS, 1)
        # Without its capabilities, not even root can raise the limits again.
        _LIBC.capset(struct.pack("Ii", 0x20080522, 0), bytes(24))


def file_rules(folder: str) -> int | None:
    """A Landlock ruleset in which only that folder is writable; None without Landlock."""
    if not _landlock_version():
        return None
    everything = _RIGHTS_BY_VERSION[min(_landlock_version(), 3)]
    ruleset = _checked(_system_call(_CREATE_RULESET, struct.pack("Q", everything), 8, 0))
    # By these names, programs open the files that are their standard streams.
    streams = ("/dev/null", "/dev/stdin", "/dev/stdout", "/dev/stderr")
    grants = dict.fromkeys(streams, _READ_FILE | _WRITE_FILE | _TRUNCATE & everything)
    for path, rights in (_readable_paths() | grants | {folder: everything}).items():
        _grant(ruleset, path, rights)
    return ruleset


def isolate(ruleset: int | None) -> None:
    """Shut this process off from other files and processes, even one with the same ruleset."""
    if ruleset is not None:
        _grant(ruleset, "/proc/self", _READ_FILE | _READ_FOLDER)
        _checked(_system_call(_RESTRICT_SELF, ruleset, 0))
        os.close(ruleset)
    if _has_seccomp():
        _filter_system_calls()


def prepare() -> None:
    """Work out once what every later fork would otherwise work out for itself."""
    missing_protections()
    _readable_paths()
    if _has_seccomp():
        _filter()
        _LIBC.capset  # noqa: B018 (ctypes looks a function up once)


def missing_protections() -> list[str]:
    """What generated code can still do on this system, but not on a recent Linux."""
    missing = [] if _has_seccomp() else ["use the network", "signal other processes"]
    return missing + ([] if _landlock_version() else ["read and write your files"])


def resource_limits(limits: RunLimits) -> Resources:
    wanted = {
        # A backstop: `watch` ends a slow run first.
        resource.RLIMIT_CPU: math.ceil(limits.seconds * limits.steps) + 2,
        resource.RLIMIT_AS: limits.memory_mb * MB,
        resource.RLIMIT_FSIZE: limits.output_mb * MB,
        resource.RLIMIT_STACK: 120 * MB,  # Contest programs recurse deeply.
        resource.RLIMIT_NOFILE: 256,
        resource.RLIMIT_CORE: 0,
    }
    with contextlib.suppress(OSError), open("/proc/loadavg") as load:
        # This limit counts all of the user's threads, so start from the node's present number.
        threads = int(load.read().split()[3].partition("/")[2])
        if threads:
            wanted[resource.RLIMIT_NPROC] = threads + _SPARE_THREADS
    found = {}
    for kind, value in wanted.items():
        _, hard = resource.getrlimit(kind)
        value = value if hard == resource.RLIM_INFINITY else min(value, hard)
        # Contest programs raise their stack's limit, and the address space still bounds it.
        found[kind] = value, hard if kind == resource.RLIMIT_STACK else value
    return found


@functools.cache
def _landlock_version() -> int:
    return max(0, _system_call(_CREATE_RULESET, 0, 0, 1)) if sys.platform == "linux" else 0


def _grant(ruleset: int, path: str, rights: int) -> None:
    try:
        opened = os.open(path, os.O_PATH)
    except OSError:
        return
    _system_call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, opened), 0)
    os.close(opened)


@functools.cache
def _readable_paths() -> dict[str, int]:
    """Programs, libraries and Python packages; not the project, the data or the home folder."""
    prefixes = {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix}
    parts = ("bin", "lib", "lib64", "pyvenv.cfg", "share/zoneinfo")
    paths = [
        *(os.path.join(prefix, part) for prefix in prefixes for part in parts),
        *(path for path in sys.path if path.endswith(("site-packages", "dist-packages"))),
        *filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)),
        *("/nix/store", "/etc/ld.so.cache", "/etc/localtime", "/dev/zero", "/dev/urandom"),
        *("/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu"),
    ]
    return {
        path: _EXECUTE | _READ_FILE | _READ_FOLDER * os.path.isdir(path)
        for path in filter(os.path.exists, map(os.path.realpath, paths))
    }


@functools.cache
def _has_seccomp() -> bool:
    known = sys.platform == "linux" and os.uname().machine in seccomp.MACHINES
    return known and sys.maxsize > 2**32 and _prctl(_PR_GET_SECCOMP) >= 0


@functools.cache
def _filter() -> tuple[bytearray, int, bytes]:
    """The filter, the place of the process's id in it, and the `sock_fprog` that points to it."""
    code = bytearray(seccomp.filter_program(os.uname().machine, _ANY_PID))
    address = ctypes.addressof(ctypes.c_char.from_buffer(code))
    return code, code.index(struct.pack("I", _ANY_PID)), struct.pack("HP", len(code) // 8, address)


def _filter_system_calls() -> None:
    code, place, program = _filter()
    struct.pack_into("I", code, place, os.getpid())
    _checked(_prctl(_PR_SET_SECCOMP, 2, program))


def _prctl(option: int, first: int = 0, second: int | bytes = 0) -> int:
    return _LIBC.prctl(*_words(option, first, second, 0, 0))


def _system_call(*arguments: int | bytes) -> int:
    return _LIBC.syscall(*_words(*arguments))


def _words(*arguments: int | bytes) -> list[ctypes.c_long | bytes]:
    return [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]


def _checked(result: int) -> int:
    if result < 0:
        raise OSError("the kernel refused a restriction that it claims to offer")
    return result
