"""Keeps freed memory in the process, for work on a CPU.

glibc hands large freed blocks back to the kernel, which must then map and zero them again for the
next update's activations and gradients, a page at a time.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT, _LARGEST_REUSED, _LARGEST_BEFORE_GLIBC_2_35 = 2**31 - 1, 2**28, 2**25


def reuse_freed_memory() -> None:
    """It lasts for the whole process. A user's own malloc settings are left as they are."""
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_" in os.environ for name in ("TRIM_THRESHOLD", "MMAP_THRESHOLD", "MMAP_MAX")
    )
    if tuned or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if not mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_BEFORE_GLIBC_2_35)
    mallopt(_M_TRIM_THRESHOLD, _KEPT)
