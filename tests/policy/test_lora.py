from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lit_difrl.policy import Lora, save_policy
from tests.policy.helpers import load, logits, plain_logits
from tests.tiny import FAMILIES, TOKENS, tiny_model


def trained(folder):
    policy = load(folder, lora=Lora(rank=4, alpha=12))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    for _ in range(2):
        optimizer.zero_grad()
        logits(policy).square().mean().backward()
        optimizer.step()
    return policy


def test_only_the_chosen_adapters_and_the_mask_train_and_all_get_a_gradient(tmp_path):
    policy = load(tiny_model(tmp_path), lora=Lora(rank=2, targets=["v_proj"]))
    logits(policy, [1, 2, 3, 4]).sum().backward()  # no mask among them
    trainable = {name: p for name, p in policy.named_parameters() if p.requires_grad}
    assert trainable.keys() == {"adapter.mask_embedding"} | {
        f"model.model.layers.{layer}.self_attn.v_proj.lora_{factor}.default.weight"
        for layer in (0, 1)
        for factor in "AB"
    }
    assert all(parameter.grad is not None for parameter in trainable.values())


def test_with_the_adapter_off_it_is_the_starting_model(tmp_path):
    start, policy = logits(load(tiny_model(tmp_path))), trained(tmp_path)
    adapted, flags = logits(policy), [p.requires_grad for p in policy.parameters()]
    assert not torch.allclose(adapted, start, atol=0.1)
    with pytest.raises(KeyError), policy.adapter_off():
        with policy.adapter_off():
            assert [p.requires_grad for p in policy.parameters()] == flags
        assert torch.equal(logits(policy), start)
        raise KeyError
    assert torch.equal(logits(policy), adapted)


@pytest.mark.parametrize("family", FAMILIES)
def test_copies_and_saved_folders_are_merged(tmp_path, family):
    source = tiny_model(tmp_path / "source", family)
    policy = trained(source)
    expected, copied = logits(policy), policy.plain_copy()
    save_policy(policy, tmp_path / "out")
    assert torch.equal(logits(policy), expected)
    saved = load_file(tmp_path / "out/model.safetensors")
    assert saved.keys() == load_file(source / "model.safetensors").keys()
    mask_row = saved["model.embed_tokens.weight"][policy.mask_id]
    assert torch.equal(mask_row, policy.adapter.mask_embedding)
    assert not torch.equal(mask_row, policy.model.get_input_embeddings().weight[policy.mask_id])
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for merged in (logits(copied), plain_logits(plain)):
        torch.testing.assert_close(merged[:, :TOKENS], expected[:, :TOKENS], atol=1e-4, rtol=0)
    assert not copied.has_adapter and not any(p.requires_grad for p in copied.parameters())


@pytest.mark.parametrize("lora", [False, True])
def test_a_copy_reads_parameters_only_while_they_are_gathered(tmp_path, lora):
    policy = (trained if lora else load)(tiny_model(tmp_path))
    expected = logits(policy.plain_copy())
    whole = {parameter: parameter.data for parameter in policy.parameters()}
    for parameter in whole:
        parameter.data = torch.empty(0)

    @contextmanager
    def gather(parameters):
        for parameter in parameters:
            parameter.data = whole[parameter].clone()
        yield
        for parameter in parameters:
            parameter.data.fill_(torch.nan)

    assert torch.equal(logits(policy.plain_copy(gather=gather)), expected)
