"""The fused model equals transformers' own, and steps aside for one that has been altered."""

import numpy as np
import pytest
import torch

from lit_difrl.policy import Lora
from lit_difrl.sampling import Decoding, Engine, EngineConfig, fused
from lit_difrl.sampling.cache import PagedCache
from lit_difrl.sampling.fused import FusedModel, can_fuse
from lit_difrl.sampling.guessing import UNDRAWN, guesses_from, score_candidates
from lit_difrl.sampling.kernels import cpu
from lit_difrl.sampling.runner import FUSED, ForwardInput, ModelRunner, Route
from tests.sampling.helpers import load, random_requests
from tests.sampling.plain import assert_same, plain_sample
from tests.sampling.test_kernels import BUILDS, built
from tests.tiny import tiny_drafter, tiny_model

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
MODELS = {
    "qwen3": ("qwen3", {"rms_norm_eps": 0.1}),
    "wide heads": ("qwen3", {"head_dim": 64, "attention_bias": True, "rope_parameters": YARN}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {"intermediate_size": 37}),
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
}


def check_against_the_plain_sampler(policy, plain=None):
    requests, decoding = random_requests([2, 5, 13]), Decoding(32, threshold=0.4)
    actual = Engine(policy, EngineConfig(fallback="error"), page_tokens=8).generate(
        requests, decoding
    )
    assert_same(actual, plain_sample(plain or policy, requests, decoding))


@pytest.mark.parametrize("in_bf16", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_samples_equal_the_plain_samplers(tmp_path, model, in_bf16):
    family, config = MODELS[model]
    policy = load(tiny_model(tmp_path, family, **config), shift=family == "llama")
    generator = torch.Generator().manual_seed(0)
    for vector in (p for p in policy.parameters() if p.ndim == 1):  # they start as all 0 or all 1
        vector.data += 0.3 * torch.randn(vector.shape, generator=generator)
    if in_bf16:
        policy.bfloat16().float()
    assert can_fuse(policy) and FusedModel(policy).head.in_bf16 == in_bf16
    check_against_the_plain_sampler(policy)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("in_bf16", [False, True])
def test_products_of_any_number_of_rows_are_exact_and_alike(policy, monkeypatch, build, in_bf16):
    monkeypatch.setattr(cpu, "library", lambda size: built(build, size))
    if in_bf16:
        policy.bfloat16().float()
    model, hidden = FusedModel(policy), torch.randn(203, 32, generator=torch.Generator())
    whole = model.logits(hidden)
    expected = hidden @ policy.head.weight.T
    expected[:, policy.mask_id] = 0  # the mask's row is not packed, as the sampler never reads it
    torch.testing.assert_close(whole, expected)
    assert all(model.logits(hidden[:rows]).equal(whole[:rows]) for rows in (*range(1, 20), 97))


@pytest.mark.parametrize("threads", [2, 7])
def test_a_response_does_not_depend_on_how_threads_share_the_work(
    folders, tmp_path, monkeypatch, threads
):
    policy = load(tiny_drafter(tmp_path, folders["llama"], rank=70))
    requests, results = random_requests([2, 13]), []
    for count in (1, threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        engine = Engine(policy, EngineConfig(fallback="error", draft_rows=24))
        made = engine.generate(requests, Decoding(16))
        results.append([(x.token_ids, x.logprobs, x.rounds) for x in made])
        assert FUSED in engine.route.names
    assert results[0] == results[1]


def test_one_weight_beyond_bf16_keeps_its_matrix_in_fp32(policy):
    policy.bfloat16().float().head.weight.data[-1, -1] = 1 + 2**-8
    assert not FusedModel(policy).head.in_bf16


def fused_and_plain(policy, depths):
    """The hidden states of causal blocks whose rows have these depths."""
    count, size = depths.shape
    places, starts = np.tile(np.arange(size), (count, 1)), np.zeros(count, int)
    unseen = (1 << size - 1 - places) - 1
    rows = ForwardInput(np.arange(count), places + 9, places, starts, starts + size, unseen, depths)
    outputs = []
    for route in (Route((FUSED,), FusedModel(policy)), Route()):
        cache = PagedCache(policy.architecture, count, 32, count, 32, policy.dtype, policy.device)
        assert all(cache.reserve(slot, size) for slot in range(count))
        with torch.no_grad():
            outputs.append(ModelRunner(policy, cache, route).forward(rows))
    return outputs


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [{}, {"rank": 70, "alpha": 35.0}, {"noise": "uniform", "targets": ["k_proj", "down_proj"]}],
)
@pytest.mark.parametrize("count", [2, 54])  # the second has a run of noisy rows across two bands
def test_noisy_rows_equal_the_stock_layers(
    folders, tmp_path, monkeypatch, settings, threads, count
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    policy = load(tiny_drafter(tmp_path, folders["qwen2"], **settings))
    depths = np.resize([[0, 0, 1, 2], [0, 1, 1, 0], [0, 1, 2, 1], [1, 0, 0, 0]], (count, 4))
    depths[23:25] = 1
    torch.testing.assert_close(*fused_and_plain(policy, depths), atol=1e-4, rtol=0)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("clean, noisy", [(8, 1), (7, 5), (1, 8), (11, 10)])
def test_only_noisy_rows_may_be_rounded(tmp_path, monkeypatch, build, clean, noisy):
    monkeypatch.setattr(cpu, "library", lambda size: built(build, size))
    source = tiny_model(tmp_path / "model", "qwen2", head_dim=16)
    policy = load(tiny_drafter(tmp_path / "drafter", source)).bfloat16().float()
    depths = np.array([[0] * clean + [1] * noisy])
    fast, plain = fused_and_plain(policy, depths)
    assert fast[:, :clean].equal(fused_and_plain(policy, 0 * depths)[0][:, :clean])
    assert (fast - plain).norm(dim=-1).max() < 0.03 * plain.norm(dim=-1).min()


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("width", [0, 37])
def test_candidates_are_scored_as_in_pytorch(folders, tmp_path, monkeypatch, build, width):
    monkeypatch.setattr(cpu, "library", lambda size: built(build, size))
    policy = load(tiny_drafter(tmp_path, folders["llama"], markov_width=width))
    logits = 4 * torch.randn(4, policy.vocab_size, generator=torch.Generator().manual_seed(0))
    logits[0, -1], drawn = 20, [7, UNDRAWN, UNDRAWN, 0]
    with torch.no_grad():
        scores = FusedModel(policy).score_candidates(logits, drawn)
        expected = guesses_from(score_candidates(policy, logits, drawn), drawn)
    for fast, plain in zip(guesses_from(scores, drawn), expected, strict=True):
        assert (fast.tokens, fast.before) == (plain.tokens, plain.before)
        assert bool(fast.before) == bool(width)
        for last in (*plain.before, 255):
            assert fast.after(last) == pytest.approx(plain.after(last), abs=1e-5)


def test_weights_are_copied_only_with_room(policy, monkeypatch):
    monkeypatch.setattr(fused, "MEMORY_SHARE", 1e-12)
    assert not can_fuse(policy)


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
    assert can_fuse(policy)
    ALTERATIONS[alteration](policy.model.model.layers[1])
    assert not can_fuse(policy)


def test_the_gate_is_exact_far_from_zero(policy):
    for layer in policy.model.model.layers:
        layer.mlp.gate_proj.weight.data *= 100
    check_against_the_plain_sampler(policy)


@pytest.mark.parametrize("tensor", [torch.ones(4, 8)[:, ::2], torch.ones(4, 4).half()])
def test_a_tensor_that_a_kernel_would_misread_is_refused(tensor):
    with pytest.raises(ValueError, match="cannot read"):
        cpu.address(tensor)
