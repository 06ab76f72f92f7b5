"""Two ranks widen their blocks as one process does, from blocks of one, which run no mask."""

from functools import cache

import pytest

from lit_difrl.callbacks import Schedules
from lit_difrl.objectives import Distill
from lit_difrl.policy import Lora
from lit_difrl.runs import checkpoint_files
from lit_difrl.runs.trained import load_trained
from lit_difrl.schedules import Ramp
from tests.evaluation.helpers import SaveAt
from tests.scale.cluster import on_ranks
from tests.scale.training import assert_same_run, build, train


def run(inputs, lora, where, *callbacks):
    # A sharper teacher, so that blocks of one have a gradient too.
    module, data = build(inputs, Distill(teacher_temperature=0.7), lora=Lora(2) if lora else None)
    module.policy_config.shift = True
    return train(where, module, data, Schedules(block_size=Ramp(1, 3, hold_steps=1)), *callbacks)


@cache
def alone(inputs, lora):
    return on_ranks(run, inputs, lora, "single", size=1)[0]


@pytest.mark.parametrize(
    "lora, where",
    [(True, "ddp"), (True, "zero2"), (True, "zero3"), (False, "ddp"), (False, "zero3")],
)
def test_two_ranks_widen(inputs, tmp_path, lora, where):
    path = tmp_path / "two.ckpt"
    for record in on_ranks(run, inputs, lora, where, SaveAt(2, path)):
        assert [step["schedule/block_size"] for step in record.metrics] == [1, 2, 3]
        assert_same_run(record, alone(inputs, lora))
    assert checkpoint_files.read(path)[checkpoint_files.SCHEDULED_BLOCK_SIZE] == 2
    assert load_trained(str(path))[0].block_size == 2
