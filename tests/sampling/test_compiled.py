"""What a CPU can show of the GPU's decode step: it traces whole, once, and has a way back."""

import dataclasses

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from lit_difrl.policy.linear import bucket
from lit_difrl.sampling import Decoding, Engine, compiled, engine, runner, self_check
from tests.sampling.helpers import load, random_requests
from tests.sampling.plain import assert_same, assert_same_text
from tests.tiny import tiny_drafter, tiny_model


@pytest.fixture
def compile_with(monkeypatch):
    """Makes the engine compile its step on a CPU too, with the given backend."""

    def use(backend):
        layer = torch.compile(compiled._layer, fullgraph=True, backend=backend)
        monkeypatch.setattr(compiled, "_compiled_layer", lambda: layer)
        monkeypatch.setattr(self_check, "offered", lambda *_: [runner.KERNEL, runner.COMPILE])

    yield use
    torch.compiler.reset()


@pytest.mark.filterwarnings("error:The fast path")
@pytest.mark.parametrize("family, shift", [("qwen3", False), ("llama", True)])
def test_one_graph_serves_every_batch_cache_and_threshold(folders, compile_with, family, shift):
    policy, decoding = load(folders[family], shift=shift), Decoding(6, threshold=0.9)
    rollouts = [
        (random_requests([5, 30]), decoding),
        (random_requests(range(1, 20)), dataclasses.replace(decoding, threshold=0.3)),
        (random_requests([2]), dataclasses.replace(decoding, temperature=0)),
    ]
    expected = [Engine(policy).generate(*rollout) for rollout in rollouts]
    compile_with(counter := CompileCounter())

    for rollout, trajectories in zip(rollouts, expected, strict=True):
        actual = Engine(policy, page_tokens=8, static_shapes=True).generate(*rollout)
        assert_same(actual, trajectories)
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("error:The fast path")
def test_drafting_takes_one_more_graph(folders, compile_with, tmp_path):
    policy = load(tiny_drafter(tmp_path, folders["qwen3"]))
    rollouts = [(random_requests(range(1, n)), Decoding(9, draft_rows=n)) for n in (3, 9, 20)]
    expected = [Engine(policy).generate(*rollout) for rollout in rollouts]
    compile_with(counter := CompileCounter())
    for rollout, trajectories in zip(rollouts, expected, strict=True):
        assert_same_text(Engine(policy, static_shapes=True).generate(*rollout), trajectories)
    assert counter.frame_count == 2


def test_a_forward_reads_no_value_on_the_host(folders, monkeypatch, tmp_path):
    """Meta tensors have no values, so any such read raises. A CUDA graph cannot hold one."""
    policy, shapes = load(tiny_drafter(tmp_path, folders["qwen2"])), []
    valueless, meta = policy.plain_copy(device="meta"), torch.device("meta")

    class Shadowed(runner.ModelRunner):
        def run(self, inputs):
            cache = engine.PagedCache(policy.architecture, 8, 64, 1, 8, policy.dtype, meta)
            output = super().run(inputs)
            shadow = runner.ModelRunner(valueless, cache, runner.Route(), static=True).run(inputs)
            shapes.append((len(inputs), shadow.shape == output.shape))
            return output

    monkeypatch.setattr(engine, "ModelRunner", Shadowed)
    Engine(policy, static_shapes=True).generate(random_requests([3]), Decoding(6))
    assert set(shapes) == {(7, True), (8, True)}  # without noisy rows, and with


@pytest.mark.filterwarnings("error:The fast path")
@pytest.mark.parametrize("family, products", [("qwen2", 4), ("gemma2", 4), ("gpt2", 0)])
def test_projections_of_one_input_share_a_product(tmp_path, compile_with, family, products):
    policy, found = load(tiny_model(tmp_path, family)).requires_grad_(False), set()
    for vector in (p for p in policy.parameters() if p.ndim == 1):
        vector += 0.3 * torch.randn(vector.shape, generator=torch.Generator().manual_seed(0))
    rollout = random_requests([5, 9]), Decoding(6)
    expected = Engine(policy).generate(*rollout)

    def counting(graph, inputs):
        found.add(sum(node.target is torch.nn.functional.linear for node in graph.graph.nodes))
        return graph

    compile_with(counting)
    assert_same(Engine(policy).generate(*rollout), expected)
    assert found == {products}


def test_a_compiler_that_fails_gives_one_warning_and_the_same_samples(policy, compile_with):
    def broken(graph, inputs):
        raise OSError("no compiler here")

    rollout = random_requests([5, 9]), Decoding(6)
    expected, own = Engine(policy).generate(*rollout), Engine(policy)
    compile_with(broken)
    with pytest.warns(UserWarning, match="(?s)layers' failed.*no compiler here") as warned:
        for _ in range(2):
            assert_same(own.generate(*rollout), expected)
            own.close()
    assert sum("fast path" in str(warning.message) for warning in warned) == 1


def test_padded_sizes_are_few_and_close():
    counts = np.arange(1, 4097)
    padded = np.array([bucket(int(count), 4, 8) for count in counts])
    assert (counts <= padded).all() and (padded <= np.maximum(counts * 1.25, counts + 7)).all()
    assert len(set(padded)) <= 32
