"""What a process gives up, for good, before it runs generated code. None of it needs privileges."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import math
import os
import resource
import struct
import sys

from lit_difrl.rewards.sandbox.limits import MB, Limits

_LIBC = ctypes.CDLL(None)
_PR_GET_SECCOMP, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 21, 22, 38

# linux/landlock.h
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_RIGHTS_BY_VERSION = {1: (1 << 13) - 1, 2: (1 << 14) - 1, 3: (1 << 15) - 1}

# For each machine: its audit code, then the numbers of the calls that are always refused (socket,
# io_uring_setup, tkill, pidfd_send_signal), then of those that signal the process which their
# first argument names (kill, tgkill, rt_sigqueueinfo, rt_tgsigqueueinfo).
_SYSTEM_CALLS = {
    "x86_64": (0xC000003E, (41, 425, 200, 424), (62, 234, 129, 297)),
    "aarch64": (0xC00000B7, (198, 425, 130, 424), (129, 131, 138, 240)),
}


def confine(limits: Limits) -> None:
    """Apply every restriction that this system offers. The current folder stays writable."""
    _limit_resources(limits)
    if sys.platform != "linux":
        return
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    # Without its capabilities, not even root can raise the limits again.
    _LIBC.capset(struct.pack("Ii", 0x20080522, 0), bytes(24))
    if _landlock_version():
        _restrict_files()
    if _has_seccomp():
        _filter_system_calls()


def missing_protections() -> list[str]:
    """What generated code can still do on this system, but not on a recent Linux."""
    missing = [] if _has_seccomp() else ["use the network", "signal your other processes"]
    return missing + ([] if _landlock_version() else ["read and write your files"])


def _limit_resources(limits: Limits) -> None:
    wanted = {
        # A backstop: `watch` ends a slow run first.
        resource.RLIMIT_CPU: math.ceil(limits.seconds * limits.steps) + 2,
        resource.RLIMIT_AS: limits.memory_mb * MB,
        resource.RLIMIT_FSIZE: limits.output_mb * MB,
        resource.RLIMIT_STACK: 120 * MB,  # Contest programs recurse deeply.
        resource.RLIMIT_NOFILE: 256,
        resource.RLIMIT_CORE: 0,
    }
    for kind, value in wanted.items():
        _, hard = resource.getrlimit(kind)
        value = value if hard == resource.RLIM_INFINITY else min(value, hard)
        with contextlib.suppress(ValueError, OSError):  # macOS refuses some.
            resource.setrlimit(kind, (value, value))


def _landlock_version() -> int:
    return max(0, _system_call(_CREATE_RULESET, 0, 0, 1)) if sys.platform == "linux" else 0


def _restrict_files() -> None:
    everything = _RIGHTS_BY_VERSION[min(_landlock_version(), 3)]
    ruleset = _checked(_system_call(_CREATE_RULESET, struct.pack("Q", everything), 8, 0))
    grants = dict.fromkeys(_readable_paths(), _EXECUTE | _READ_FILE | _READ_FOLDER)
    # By these names, programs open the files that are their standard streams.
    streams = ("/dev/null", "/dev/stdin", "/dev/stdout", "/dev/stderr")
    grants |= dict.fromkeys(streams, _READ_FILE | _WRITE_FILE | _TRUNCATE & everything)
    for path, rights in (grants | {".": everything}).items():
        try:
            opened = os.open(path, os.O_PATH)
        except OSError:
            continue
        rights &= everything if os.path.isdir(path) else ~_READ_FOLDER
        _system_call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, opened), 0)
        os.close(opened)
    _checked(_system_call(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _readable_paths() -> list[str]:
    """Programs, libraries and Python packages; not the project, the data or the home folder."""
    prefixes = {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix}
    parts = ("bin", "lib", "lib64", "pyvenv.cfg", "share/zoneinfo")
    return [
        *(os.path.join(prefix, part) for prefix in prefixes for part in parts),
        *(path for path in sys.path if path.endswith(("site-packages", "dist-packages"))),
        *filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)),
        *("/nix/store", "/etc/ld.so.cache", "/etc/localtime", "/dev/zero", "/dev/urandom"),
        *("/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu"),
    ]


def _has_seccomp() -> bool:
    known = sys.platform == "linux" and os.uname().machine in _SYSTEM_CALLS
    return known and sys.maxsize > 2**32 and _prctl(_PR_GET_SECCOMP) >= 0


def _filter_system_calls() -> None:
    """Refuse new sockets, and signals to anything but this process and its group."""
    machine, refused, signalling = _SYSTEM_CALLS[os.uname().machine]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    # (instruction, operand, label if true, label if false); None is the next instruction.
    program = [
        (load, 4, None, None),  # the machine
        (if_equal, machine, None, "refuse"),
        (load, 0, None, None),  # the call's number
        (if_at_least, 0x40000000, "refuse", None),  # x32 has numbers of its own
        *((if_equal, number, "refuse", None) for number in refused),
        *((if_equal, number, "target", None) for number in signalling),
        (answer, 0x7FFF0000, None, None),
        (load, 16, None, None),  # target: the first argument
        (if_equal, os.getpid(), "allow", None),
        (if_equal, 0, "allow", "refuse"),
        (answer, 0x7FFF0000, None, None),  # allow
        (answer, 0x00050000 | errno.EPERM, None, None),  # refuse
    ]
    labels = {"target": len(program) - 5, "allow": len(program) - 2, "refuse": len(program) - 1}
    code = b""
    for index, (instruction, operand, *jumps) in enumerate(program):
        offsets = [labels[label] - index - 1 if label else 0 for label in jumps]
        code += struct.pack("HBBI", instruction, *offsets, operand)
    buffer = ctypes.create_string_buffer(code)
    _checked(_prctl(_PR_SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(buffer))))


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
