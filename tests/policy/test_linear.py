"""Products with a frozen weight equal torch's own, gradients included."""

import pytest
import torch
import torch.nn.functional as F

from lit_difrl.policy.linear import linear


@pytest.mark.parametrize("rows", [(0,), (1,), (32,), (37,), (3, 45)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("trained", [(), ("weight",), ("bias",)])
def test_outputs_and_gradients_equal_torchs(rows, transposed, trained):
    generator = torch.Generator().manual_seed(0)
    shapes = {"inputs": (*rows, 26), "weight": (13, 19) if transposed else (19, 13), "bias": (19,)}
    given = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    leaves = [given[name].requires_grad_() for name in ("inputs", *trained)]
    inputs, weight, bias = given.values()
    arguments = inputs[..., ::2], weight.T if transposed else weight, bias
    results = []
    for function in (linear, F.linear):
        output = function(*arguments)
        output[..., 3] = 0  # as the mask token's logit is
        # A sum's gradient has strides of 0, and a square's differs in every place.
        losses = output.sum(), output.square().sum()
        gradients = [torch.autograd.grad(loss, leaves, retain_graph=True) for loss in losses]
        results.append((output, gradients))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-5)


def test_autocast_still_rounds():
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(torch.ones(64, 3), torch.ones(4, 3)).dtype == torch.bfloat16


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="only MKL is replaced")
def test_rows_of_every_count_make_few_kernels():
    with torch.profiler.profile(record_shapes=True) as profile:
        for rows in range(1, 513):
            linear(torch.ones(rows, 3), torch.ones(4, 3))
    calls = [event for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]
    assert len({event.input_shapes[0][0] for event in calls}) == 33
