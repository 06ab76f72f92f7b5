"""What a step on two ranks measures, holds and frees."""

import gc

import pytest
import torch

from lit_difrl.callbacks.base import StepCallback
from lit_difrl.objectives import Distill, PolicyGradient, ValueModel
from lit_difrl.policy import Policy, PolicyConfig, load_policy
from lit_difrl.sampling.cache import PagedCache
from tests.scale.cluster import on_ranks
from tests.scale.training import build, distance, train


def one_domain_each(inputs):
    module, data = build(inputs, Distill(), prompts=4, grader="as_the_row_says")
    data.ordered_epochs = 1
    return train("zero2", module, data, steps=1)


def test_each_row_counts_once_whichever_rank_has_it(inputs):
    ranks = on_ranks(one_domain_each, inputs)
    domains = [[row.domain for row in record.own_rows[0]] for record in ranks]
    assert domains == [["math"] * 2, ["science"] * 2]
    for record in ranks:
        (step,), ((scores, _),) = record.metrics, record.evaluations
        assert step["rollout/accuracy"] == 0.25
        assert (step["rollout/accuracy/math"], step["rollout/accuracy/science"]) == (0.5, 0)
        assert (scores["eval/accuracy"], scores["eval/rows/sampled/samples"]) == (0.2, 5)
        assert scores["eval/rows/sampled/accuracy/math"] == 0.5
        assert scores["eval/rows/sampled/accuracy/science"] == 0


class BeforeTheUpdate(StepCallback):
    def on_grading_end(self, trainer, module, samples):
        objects = gc.get_objects()
        models = [o for o in objects if type(o) is Policy and o.device.type != "meta"]
        assert set(models) == {module.policy, module.objective.teacher.model}
        assert not any(type(o) is PagedCache for o in objects)
        assert module.policy.head.weight.numel() == 0, "the weights should be in shards"
        assert module.policy.training and module.policy.model.model.layers[0].training


def sharded(inputs):
    gc.collect()
    gc.disable()  # a GPU's memory must not wait for the collector
    module, data = build(inputs, Distill())
    record = train("zero3", module, data, BeforeTheUpdate(), steps=2)
    return record, module.objective.teacher.model.state_dict()


def test_zero3_frees_the_samplers_memory_and_leaves_the_teacher_alone(inputs):
    for record, teacher in on_ranks(sharded, inputs):
        plain = load_policy(PolicyConfig(str(inputs / "model")))
        torch.testing.assert_close(teacher, plain.state_dict(), rtol=0, atol=0)
        assert distance(dict(plain.named_parameters("policy")), record.start) == 0
        assert distance(record.weights, record.start) > 1e-3


def in_bf16(inputs, where, precision, rl):
    objective = PolicyGradient(truncated="keep", value=ValueModel()) if rl else Distill()
    module, data = build(inputs, objective, lr=1e-6)
    record = train(where, module, data, steps=1, precision=precision)
    weight = module.policy.model.model.norm.weight
    if where != "ddp":
        from deepspeed.utils import safe_get_full_fp32_param

        weight = safe_get_full_fp32_param(weight)
    return record, weight.detach(), module.policy.model.model.rotary_emb.inv_freq


@pytest.mark.parametrize(
    "where, precision, rl",
    [
        ("ddp", "bf16-mixed", True),
        ("zero1", "bf16-true", False),
        ("zero3-offload", "bf16-mixed", True),
    ],
)
def test_bf16_keeps_rotary_frequencies_and_tiny_steps_in_fp32(inputs, where, precision, rl):
    exact = load_policy(PolicyConfig(str(inputs / "model"))).model.model.rotary_emb.inv_freq
    for record, norm, frequencies in on_ranks(in_bf16, inputs, where, precision, rl):
        assert frequencies.dtype == torch.float32 and frequencies.equal(exact)
        assert (norm != 1).float().mean() > 0.9 and (norm - 1).abs().max() < 1e-5
        (step,) = record.metrics
        assert step["train/skipped_updates"] == 0 and step["train/logprob_gap"] < 0.05
