"""What sampler and trainer share of the vocabulary maths.

Shapes: N rows, V vocabulary, H hidden size.
"""

import torch
from torch import Tensor

from lit_difrl.policy.linear import linear

# Its probability is exactly 0, and unlike -inf it leaves 0 * log(0) finite.
EXCLUDED = -1e9
CPU_CHUNK, GPU_CHUNK = 2**23, 2**27
ALIGNMENT = 64


def chunk_rows(weight: Tensor) -> int:
    """How many rows of logits to hold at once for the head `weight` [V, H]."""
    elements = GPU_CHUNK if weight.is_cuda else CPU_CHUNK
    return max(1, elements // weight.shape[0])


def aligned_parts(weight: Tensor) -> list[slice]:
    """The head's rows, as products should take them.

    Tensor cores need aligned rows of logits, which a mask token's new row would spoil.
    """
    count = len(weight)
    edge = count if weight.dtype.itemsize >= 4 else count // ALIGNMENT * ALIGNMENT
    return [part for part in (slice(0, edge), slice(edge, count)) if part.start < part.stop]


def product(hidden: Tensor, weight: Tensor) -> Tensor:
    """[N, V] in fp32. In bf16, logits above 16 would lie an eighth apart."""
    hidden = hidden.to(weight.dtype)
    if weight.dtype.itemsize >= 4:
        return linear(hidden, weight).float()
    if weight.is_cuda:
        parts = [torch.mm(hidden, weight[x].T, torch.float32) for x in aligned_parts(weight)]
    else:  # which has no such product, so the weight is widened a piece at a time
        parts = [torch.mm(hidden.float(), x.float().T) for x in weight.split(1024)]
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def capped(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else (values / cap).tanh() * cap


def exclude(logits: Tensor, mask_id: int, value: float = EXCLUDED) -> Tensor:
    """Set the mask token's column in place. A drafted model's `mask_id` is past the last."""
    logits[:, mask_id : mask_id + 1] = value
    return logits
