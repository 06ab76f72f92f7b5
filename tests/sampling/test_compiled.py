"""What a CPU can show of the GPU's decode step: it traces whole, once, and has a way back."""

import dataclasses

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from lit_difrl.policy.fast_path import FastPath
from lit_difrl.sampling import Decoding, Engine, engine, runner
from lit_difrl.sampling.runner import _bucket
from tests.sampling.helpers import load, random_requests
from tests.sampling.plain import assert_same, assert_same_text
from tests.tiny import tiny_drafter


@pytest.fixture
def compile_with(monkeypatch):
    """Makes the engine compile its step on a CPU too, with the given backend."""

    def use(backend):
        compiled = torch.compile(runner._layer, fullgraph=True, backend=backend)
        monkeypatch.setattr(runner, "_compiled_layer", lambda: compiled)
        monkeypatch.setattr(runner, "COMPILE", FastPath(runner.COMPILE.name))
        monkeypatch.setattr(engine, "ModelRunner", runner.CompiledRunner)
        monkeypatch.setattr(engine, "can_fuse", lambda policy: False)  # as on a GPU

    yield use
    torch.compiler.reset()


@pytest.mark.filterwarnings("error:compiling")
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


@pytest.mark.filterwarnings("error:compiling")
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
            cache = engine.PagedCache(policy.model.config, 8, 64, 1, 8, policy.dtype, meta)
            output = super().run(inputs)
            shadow = runner.ModelRunner(valueless, cache, None, static=True).run(inputs)
            shapes.append((len(inputs), shadow.shape == output.shape))
            return output

    monkeypatch.setattr(engine, "ModelRunner", Shadowed)
    Engine(policy, static_shapes=True).generate(random_requests([3]), Decoding(6))
    assert set(shapes) == {(7, True), (8, True)}  # without noisy rows, and with


def test_a_compiler_that_fails_gives_one_warning_and_the_same_samples(policy, compile_with):
    def broken(graph, inputs):
        raise OSError("no compiler here")

    rollout = random_requests([5, 9]), Decoding(6)
    expected = Engine(policy).generate(*rollout)
    compile_with(broken)
    with pytest.warns(UserWarning, match="(?s)decode step failed.*no compiler here") as warned:
        for _ in range(2):
            assert_same(Engine(policy, static_shapes=True).generate(*rollout), expected)
    assert sum("decode step" in str(warning.message) for warning in warned) == 1


def test_running_out_of_memory_does_not_end_a_fast_path():
    path = FastPath("allocating")
    with pytest.raises(RuntimeError, match="allocate"):
        path.run(lambda: torch.empty(2**60, dtype=torch.uint8), lambda: None)
    assert path.run(lambda: "fast", lambda: "plain") == "fast"


def test_padded_sizes_are_few_and_close():
    counts = np.arange(1, 4097)
    padded = np.array([_bucket(int(count), 8) for count in counts])
    assert (counts <= padded).all() and (padded <= np.maximum(counts * 1.25, counts + 7)).all()
    assert len(set(padded)) <= 32
