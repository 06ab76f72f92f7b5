import pytest
import torch

from lit_difrl.policy.flex import FLEX
from lit_difrl.sampling.kernels import KERNEL
from lit_difrl.sampling.runner import CAPTURE, COMPILE


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """The GPU. A fast path that gives up fails the test, which the plain path would pass."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    paths = (KERNEL, COMPILE, CAPTURE, FLEX)
    for path in paths:
        monkeypatch.setattr(path, "failed", False)
    torch.compiler.reset()  # the tests' many models would use up the limit on recompiling
    yield torch.device("cuda", 0)
    assert not [path.name for path in paths if path.failed]
