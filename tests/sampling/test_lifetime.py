"""What a loaded model keeps between calls never changes an answer, and can be given back."""

import copy
import pickle

import pytest
import torch

from lit_difrl import load
from lit_difrl.sampling import generation
from lit_difrl.sampling.fused import FusedModel
from tests.tiny import tiny_model


@pytest.fixture
def model(tmp_path):
    return load(tiny_model(tmp_path, "llama"))


def answers(model):
    return [t.token_ids for t in model.generate(["Hi", "Hi"], max_new_tokens=12)]


def test_a_call_in_inference_mode_may_be_followed_by_one_outside_it(model):
    with torch.inference_mode():
        first = answers(model)
    assert answers(model) == first


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_model_can_be_copied(model, duplicate):
    assert answers(model) == answers(duplicate(model))


def test_a_write_through_data_is_noticed(model):
    before = answers(model)
    model.policy.model.model.layers[0].mlp.down_proj.weight.data.mul_(-20)
    assert before != answers(model) == answers(copy.deepcopy(model))


def test_a_hook_that_is_added_later_runs(model):
    answers(model)
    calls = []
    model.policy.model.model.layers[0].register_forward_hook(lambda *_: calls.append(None))
    answers(model)
    assert calls


def test_only_a_small_cache_is_kept_and_close_frees_it(model, monkeypatch):
    first = answers(model)
    assert model.engine.held_bytes > 0
    model.close()
    assert model.engine.held_bytes == 0
    monkeypatch.setattr(generation, "KEPT_CACHE_BYTES", 1)
    assert answers(model) == first and model.engine.held_bytes == 0


def test_the_masks_row_does_not_keep_the_head_from_bf16(model):
    policy = model.policy.bfloat16().float()
    policy.head.weight[policy.mask_id] = 1 / 3
    assert FusedModel(policy).head.in_bf16
