"""Random draws as a stateless hash, so that batching, world size and resuming change none.

`uniform(key(seed, step, slot, index, "token"), positions, rounds)` is the same number wherever
and whenever it is asked for. The mixing function is SplitMix64's.
"""

import zlib

import numpy as np
from numpy.typing import ArrayLike, NDArray


def _absorb(state: ArrayLike, *parts: ArrayLike) -> NDArray[np.uint64]:
    bits = np.asarray(state, dtype=np.uint64)
    with np.errstate(over="ignore"):
        for part in parts:
            bits = (bits ^ np.asarray(part).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
            bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            bits = bits ^ (bits >> np.uint64(31))
    return bits


def key(*parts: int | str) -> int:
    """A 64-bit name for a stream of draws. A key may be a part of another key."""
    numbers = [zlib.crc32(p.encode()) if isinstance(p, str) else int(p) % 2**64 for p in parts]
    return int(_absorb(0, *map(np.uint64, numbers)))


def uniform(keys: ArrayLike, *coordinates: ArrayLike) -> NDArray[np.float32]:
    """Numbers strictly between 0 and 1, broadcast over the keys and integer coordinates."""
    bits = _absorb(keys, *coordinates, 0) >> np.uint64(41)
    return ((bits + 0.5) / 2**23).astype(np.float32)
