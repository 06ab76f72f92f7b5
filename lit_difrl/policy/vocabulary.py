"""What sampler and trainer share of the vocabulary maths."""

import torch
from torch import Tensor

# Its probability is exactly 0, and unlike -inf it leaves 0 * log(0) finite.
EXCLUDED = -1e9
CPU_CHUNK, GPU_CHUNK = 2**23, 2**27


def chunk_rows(weight: Tensor) -> int:
    """How many rows of logits to hold at once for the head `weight` [V, hidden]."""
    elements = GPU_CHUNK if weight.is_cuda else CPU_CHUNK
    return max(1, elements // weight.shape[0])


def logits_without(hidden: Tensor, weight: Tensor, mask_id: int) -> Tensor:
    """Logits in fp32, with the mask token left out."""
    return exclude(torch.mm(hidden.to(weight.dtype), weight.T).float(), mask_id)


def exclude(logits: Tensor, mask_id: int, value: float = EXCLUDED) -> Tensor:
    """Set the mask token's column in place. A drafted model's `mask_id` is past the last."""
    logits[:, mask_id : mask_id + 1] = value
    return logits
