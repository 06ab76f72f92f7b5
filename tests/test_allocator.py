"""Each case runs in a process of its own, because the setting cannot be undone."""

import os
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import psutil
from lit_difrl.policy.allocator import reuse_freed_memory

reuse_freed_memory()
blocks = [bytearray(2**23) for _ in range(8)]
held = psutil.Process().memory_info().rss
del blocks
print(held - psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc")
@pytest.mark.parametrize(
    ("own", "kept"),
    [
        ({}, True),
        ({"MALLOC_MMAP_THRESHOLD_": "131072"}, False),
        ({"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=131072"}, False),
    ],
)
def test_freed_memory_is_kept_unless_the_user_has_tuned_malloc(own, kept):
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    returned = int(subprocess.check_output([sys.executable, "-c", PROGRAM], env=plain | own))
    assert (returned < 2**23) is kept
