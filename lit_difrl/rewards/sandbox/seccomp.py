"""The system calls that generated code may not make. Linux on x86-64 and ARM64 only."""

from __future__ import annotations

import errno
import struct

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

# Each call's number on each of MACHINES.
_REFUSED = {
    "socket": (41, 198),
    "io_uring_setup": (425, 425),  # It can open sockets.
    "shmget": (29, 194),  # Its memory would outlive the process.
    "tkill": (200, 130),
    "pidfd_send_signal": (424, 424),
}
# The first argument of these names a process, which must be this one.
_SELF_ONLY = {
    "kill": (62, 129),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "prlimit64": (302, 261),
}
# Landlock does not cover these. They succeed and do nothing, so that copying a file still works.
_IGNORED = {
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
}
_SOCKETPAIR = (53, 199)

_LOAD, _MASK, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_CALL, _MACHINE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_SOCK_STREAM = 1

_Instruction = tuple[int, int, str | None, str | None]
"""The operation, its operand, and the blocks to go to if true and if false. None is onwards."""


def filter_program(machine: str, pid: int) -> bytes:
    """The filter as classic BPF, eight bytes an instruction."""
    column = list(MACHINES).index(machine)

    def route(calls: dict[str, tuple], block: str) -> list[_Instruction]:
        numbers = (each[column] for each in calls.values())
        return [(_IF_EQUAL, number, block, None) for number in numbers if number is not None]

    return _assemble(
        start=[
            (_LOAD, _MACHINE, None, None),
            (_IF_EQUAL, MACHINES[machine], None, "refuse"),
            (_LOAD, _CALL, None, None),
            (_IF_AT_LEAST, 0x40000000, "refuse", None),  # x32 has numbers of its own.
            *route(_REFUSED, "refuse"),
            *route(_SELF_ONLY, "self_only"),
            *route(_IGNORED, "ignore"),
            (_IF_EQUAL, _SOCKETPAIR[column], None, "allow"),
            # asyncio needs a stream pair. A datagram pair could write to any named socket.
            (_LOAD, _SECOND_ARGUMENT, None, None),
            (_MASK, 0xF, None, None),
            (_IF_EQUAL, _SOCK_STREAM, "allow", "refuse"),
        ],
        self_only=[
            (_LOAD, _FIRST_ARGUMENT, None, None),
            (_IF_EQUAL, pid, "allow", None),
            (_IF_EQUAL, 0, "allow", "refuse"),
        ],
        allow=[(_RETURN, _ALLOW, None, None)],
        ignore=[(_RETURN, _ERRNO, None, None)],
        refuse=[(_RETURN, _ERRNO | errno.EPERM, None, None)],
    )


def _assemble(**blocks: list[_Instruction]) -> bytes:
    starts: dict[str, int] = {}
    program: list[_Instruction] = []
    for name, block in blocks.items():
        starts[name] = len(program)
        program += block
    code = b""
    for index, (operation, operand, *targets) in enumerate(program):
        jumps = [starts[target] - index - 1 if target else 0 for target in targets]
        code += struct.pack("HBBI", operation, *jumps, operand)
    return code
