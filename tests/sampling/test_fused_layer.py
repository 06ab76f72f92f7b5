"""The fused layer equals transformers' own, and steps aside for one that has been altered."""

import pytest
import torch
import torch.nn.functional as F

from lit_difrl.policy import Lora
from lit_difrl.sampling import Decoding, Engine, packed
from lit_difrl.sampling.fused_layer import FusedLayer, can_fuse
from lit_difrl.sampling.kernels import cpu
from lit_difrl.sampling.products import PACK_FROM_TOKENS
from tests.sampling.helpers import load, random_requests
from tests.sampling.plain import assert_same, plain_sample
from tests.tiny import tiny_model

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="it is for MKL")
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
MODELS = {
    "qwen3": ("qwen3", {"rms_norm_eps": 0.1}),
    "wide heads": ("qwen3", {"head_dim": 64, "attention_bias": True, "rope_parameters": YARN}),
    "qwen2": ("qwen2", {"intermediate_size": 37}),
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
}


def check_against_the_plain_sampler(policy, plain=None):
    requests, decoding = random_requests([2, 5, 13]), Decoding(PACK_FROM_TOKENS, threshold=0.4)
    actual = Engine(policy, page_tokens=8).generate(requests, decoding)
    assert_same(actual, plain_sample(plain or policy, requests, decoding))


@pytest.mark.parametrize("amd", [False, True], ids=["MKL", "oneDNN"])
@pytest.mark.parametrize("model", MODELS)
def test_samples_equal_the_plain_samplers(tmp_path, monkeypatch, model, amd):
    monkeypatch.setattr(packed, "_is_amd", lambda: amd)
    family, config = MODELS[model]
    policy = load(tiny_model(tmp_path, family, **config), shift=family == "llama")
    generator = torch.Generator().manual_seed(0)
    for vector in (p for p in policy.parameters() if p.ndim == 1):  # they start as all 0 or all 1
        vector.data += 0.3 * torch.randn(vector.shape, generator=generator)
    fused, call = set(), FusedLayer.__call__
    monkeypatch.setattr(
        FusedLayer, "__call__", lambda x, *a, **k: fused.add(x.index) or call(x, *a, **k)
    )
    check_against_the_plain_sampler(policy)
    assert fused == {0, 1}


@pytest.mark.parametrize("config", [{"hidden_act": "gelu"}, {"head_dim": 12}])
def test_another_architecture_runs_its_own_layers(tmp_path, config):
    check_against_the_plain_sampler(load(tiny_model(tmp_path, **config)))


def test_an_adapter_runs_its_own_layers(folders):
    policy = load(folders["qwen3"], lora=Lora(rank=2))
    for parameter in (p for p in policy.parameters() if p.requires_grad):
        parameter.data += 0.05
    check_against_the_plain_sampler(policy, policy.plain_copy())


def subclassed(module):
    module.__class__ = type("Own", (type(module),), {})


ALTERATIONS = {
    "hook": lambda layer: layer.mlp.register_forward_hook(lambda *_: None),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda *_: None),
    "forward": lambda layer: setattr(layer.input_layernorm, "forward", lambda x: x),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.GELU()),
    "wrapper": lambda layer: setattr(layer, "mlp", torch.nn.Sequential(layer.mlp)),
    "subclass": lambda layer: subclassed(layer.self_attn),
}


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_an_altered_layer_is_not_fused(policy, alteration):
    layers = policy.model.model.layers
    ALTERATIONS[alteration](layers[1])
    assert [can_fuse(layer) for layer in layers] == [True, False]


def test_the_gate_is_exact_far_from_zero():
    gates = torch.cat([torch.linspace(-120, 120, 1001), torch.tensor([0, 1e30, torch.nan])])
    actual = cpu.gate(torch.cat([gates, torch.full_like(gates, 2)])[None], 16)[0]
    torch.testing.assert_close(actual, 2 * F.silu(gates), atol=1e-9, rtol=2e-6, equal_nan=True)


@pytest.mark.parametrize("hidden", [torch.ones(4, 8)[:, ::2], torch.ones(4, 4).half()])
def test_a_tensor_that_a_kernel_would_misread_is_refused(hidden):
    with pytest.raises(ValueError, match="norm cannot read"):
        cpu.norm(hidden, torch.ones(4), 1e-6, 16)
