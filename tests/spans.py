import numpy as np


def block_causal_spans(length, block_size, first=0):
    """The spans of one clean sequence of whole blocks that starts at index `first`."""
    ends = (np.arange(length) // block_size + 1) * block_size
    return np.stack([np.zeros_like(ends), ends], axis=-1)[:, None] + first
