"""Lightning's gradient hooks see the same gradient under every strategy, and may change it."""

import os

import pytest
import torch
from lightning.pytorch import Callback

from lit_difrl.objectives import Distill, PolicyGradient, ValueModel
from tests.scale.cluster import on_ranks
from tests.scale.training import STAGES, build, train, write_inputs

ONCE_AN_UPDATE = ["on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"]
STILL = "policy.model.model.layers.0.mlp.up_proj.weight"


class Watcher(Callback):
    """Keeps the calls and the gradients, and takes one weight's gradient away."""

    def __init__(self):
        self.calls, self.gradients = [], []

    def on_before_backward(self, trainer, module, loss):
        assert loss.requires_grad
        self.calls.append("on_before_backward")

    def on_after_backward(self, trainer, module):
        self.calls.append("on_after_backward")
        self.gradients.append({name: p.grad.clone() for name, p in module.named_parameters()})

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.calls.append("on_before_optimizer_step")
        module.get_parameter(STILL).grad.zero_()

    def on_before_zero_grad(self, trainer, module, optimizer):
        assert all(p.grad is not None for p in module.parameters())
        self.calls.append("on_before_zero_grad")


def watch(where, inputs):
    watcher = Watcher()
    record = train(where, *build(inputs, Distill()), watcher, steps=1, limit_val_batches=0)
    return watcher.calls, watcher.gradients, record


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    inputs = write_inputs(tmp_path_factory.mktemp("inputs"))
    return inputs, on_ranks(watch, "single", inputs, size=1)[0]


@pytest.mark.parametrize("where", ["ddp", *STAGES])
def test_the_hooks_see_and_change_the_whole_gradient(alone, where):
    inputs, expected = alone
    for calls, gradients, record in [expected, *on_ranks(watch, where, inputs)]:
        assert [name for name in calls if name != "on_before_backward"] == 2 * ONCE_AN_UPDATE
        assert calls[0] == calls[calls.index("on_before_zero_grad") + 1] == "on_before_backward"
        assert gradients[0][STILL].abs().max() > 1e-3
        torch.testing.assert_close(gradients, expected[1], rtol=1e-3, atol=1e-4)
        assert record.weights[STILL].equal(record.start[STILL])
        torch.testing.assert_close(record.weights, expected[2].weights, rtol=0, atol=1e-5)


class Dropper(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.get_parameter(STILL).grad = None


def with_a_value_model(where, inputs, callbacks_by_rank):
    callbacks = callbacks_by_rank[int(os.environ.get("LOCAL_RANK", 0))]
    parts = build(inputs, PolicyGradient(value=ValueModel()), samples_per_prompt=2)
    return train(where, *parts, *callbacks, steps=1, limit_val_batches=0)


class Reader(Callback):
    def on_after_backward(self, trainer, module):
        assert module.get_parameter(STILL).grad.ndim == 2


def test_zero3_takes_uneven_shards_a_hook_on_one_rank_and_a_dropped_gradient(alone):
    plain, read, dropped = (
        on_ranks(with_a_value_model, "zero3", alone[0], callbacks)[0]
        for callbacks in ([[], []], [[Reader()], []], [[Dropper()], [Dropper()]])
    )
    torch.testing.assert_close(read.weights, plain.weights, rtol=0, atol=0)
    assert not plain.weights[STILL].equal(plain.start[STILL])
    assert dropped.weights[STILL].equal(dropped.start[STILL])
