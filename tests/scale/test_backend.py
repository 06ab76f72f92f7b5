"""The backend's contract on a small network, against plain PyTorch."""

import math

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lit_difrl.trainer.backends import choose_backend
from lit_difrl.trainer.strategy import ZeRO
from lit_difrl.training.ranks import Ranks
from tests.scale.cluster import on_ranks
from tests.scale.training import STAGES

ROWS = torch.randn(8, 5, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def loss_of(net, rows):
    return net(rows.to(next(net.parameters()).dtype)).float().square().sum()


class Script(LightningModule):
    """Makes the given updates in one step. Each is (micro-batches, scale per rank, max norm)."""

    def __init__(self, updates, make_optimizer):
        super().__init__()
        self.automatic_optimization = False
        self.net, self.updates, self.make_optimizer = network(), updates, make_optimizer
        self.norms, self.weights = [], []

    def setup(self, stage):
        self.backend = choose_backend(self.trainer, Ranks())

    def configure_optimizers(self):
        groups = [{"params": list(self.net[layer].parameters())} for layer in (0, 2)]
        return self.backend.build_optimizer(self.make_optimizer, groups)

    def training_step(self, batch):
        rows = ROWS.chunk(self.trainer.world_size)[self.global_rank]
        self.keep_weights()
        for count, scales, max_norm in self.updates:
            for place, part in enumerate(rows.chunk(count)):
                scale = scales[self.global_rank] if place == 0 else scales[0]
                self.backend.accumulate(
                    lambda part=part, scale=scale: loss_of(self.net, part) * scale,
                    last=place == count - 1,
                )
            self.norms.append(self.backend.step(max_norm))
            self.keep_weights()

    def keep_weights(self):
        with self.backend.gather(list(self.parameters())):
            self.weights.append(flat(self.net))


def flat(net):
    return torch.cat([p.detach().flatten().float() for p in net.parameters()])


def play(name, updates, make_optimizer, precision="32-true"):
    zero = STAGES.get(name)
    # Without a threshold of 0, ZeRO-3 would leave such small tensors whole.
    options = {"stage3_param_persistence_threshold": 0, "reduce_bucket_size": 30}
    trainer = Trainer(
        accelerator="cpu",
        devices=1 if name == "auto" else 2,
        strategy=ZeRO(**zero, options=options) if zero else name,
        precision=precision,
        max_epochs=1,
        barebones=True,
    )
    script = Script(updates, make_optimizer)
    trainer.fit(script, [0])
    return script.norms, script.weights


def sgd(groups):
    return torch.optim.SGD(groups, lr=1.0)


def adam(groups, lr=0.01):
    return torch.optim.AdamW(groups, lr=lr, eps=1e-4, weight_decay=0.0)


def gradient_norm():
    net = network()
    loss_of(net, ROWS).backward()
    return float(torch.cat([p.grad.flatten() for p in net.parameters()]).norm())


GOOD, NAN, INFINITE = (1.0, 1.0), (1.0, math.nan), (1.0, math.inf)
COUNTS = (4, 1, 2, 1, 4)
FAULTY = [(4, NAN, 1.0), (1, GOOD, 1.0), (1, INFINITE, None), (2, NAN, None), (2, GOOD, 1.0)]


def play_all(name):
    to_100 = (100 / gradient_norm(),) * 2
    return {
        "summed": play(name, [(count, (0.01, 0.01), None) for count in COUNTS], sgd),
        "clipped": play(name, [(2, to_100, 1.0)], sgd),
        "faulty": play(name, FAULTY, adam),
        "faulty-bf16": play(name, FAULTY, adam, "bf16-mixed"),
        "small-steps": play(name, [(1, GOOD, None)] * 20, lambda g: adam(g, 1e-4), "bf16-mixed"),
    }


@pytest.fixture(scope="module", params=["ddp", *STAGES])
def played(request):
    return on_ranks(play_all, request.param)


def plain(make_optimizer, count, scale=1.0, max_norm=math.inf):
    net = network()
    optimizer, norms = make_optimizer(net.parameters()), []
    for _ in range(count):
        (loss_of(net, ROWS) * scale).backward()
        norms.append(float(nn.utils.clip_grad_norm_(net.parameters(), max_norm)))
        optimizer.step()
        optimizer.zero_grad()
    return norms, flat(net)


def test_gradients_are_summed_over_any_micro_batches_and_ranks(played):
    expected_norms, expected = plain(sgd, len(COUNTS), 0.01)
    for norms, weights in (rank["summed"] for rank in played):
        assert norms == pytest.approx(expected_norms, rel=1e-5)
        torch.testing.assert_close(weights[-1], expected, rtol=0, atol=1e-6)


def test_a_gradient_of_norm_100_is_clipped_to_1(played):
    for norms, (before, after) in (rank["clipped"] for rank in played):
        assert norms == pytest.approx([100], rel=1e-5)
        assert float((after - before).norm()) == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("run, tolerance", [("faulty", 1e-6), ("faulty-bf16", 5e-3)])
def test_one_ranks_bad_gradient_is_skipped_by_all_and_leaves_no_trace(played, run, tolerance):
    _, expected = plain(adam, 2, max_norm=1.0)
    for norms, weights in (rank[run] for rank in played):
        assert [math.isfinite(norm) for norm in norms] == [False, True, False, False, True]
        assert weights[0].equal(weights[1]) and weights[2].equal(weights[4])
        torch.testing.assert_close(weights[-1], expected, rtol=0, atol=tolerance)


def test_steps_too_small_for_bf16_add_up(played):
    _, weights = played[0]["small-steps"]
    large = weights[0].abs() > 0.25  # here one step is under a tenth of bf16's spacing
    assert (weights[-1] != weights[0])[large].float().mean() > 0.9


def test_one_process_clips_and_skips_alike():
    _, expected = plain(adam, 2, max_norm=1.0)
    bad = (math.nan,)
    norms, weights = play("auto", [(1, GOOD, 1.0), (2, bad, 1.0), (4, GOOD, 1.0)], adam)
    assert [math.isfinite(norm) for norm in norms] == [True, False, True]
    torch.testing.assert_close(weights[-1], expected, rtol=0, atol=1e-6)
