"""Tiny folders in the layouts of published checkpoints, whose remote code must never run."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_difrl.errors import UserError
from lit_difrl.policy import inspect_model, require_same_tokenizer, save_policy
from tests.policy.helpers import edit_json, load, logits, plain_logits
from tests.tiny import tiny_model

REAL_ROWS = {"vocab_size": 151680, "hidden_size": 16}  # enough rows for the real mask ids


def publish(folder, model_type, **entries):
    """Turn a tiny model into a checkpoint with remote code, as transformers 4 writes them."""
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    edit_json(
        folder / "config.json",
        drop=["rope_parameters", "layer_types", "dtype"],
        model_type=model_type,
        architectures=["Remote"],
        auto_map={"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Remote"},
        rope_theta=1000000,
        rope_scaling=None,
        torch_dtype="bfloat16",
        **entries,
    )
    return folder


@pytest.mark.parametrize(
    ("model_type", "family", "entries", "expected"),
    [
        ("sdar", "qwen3", {"attn_implementation": "flex_attention"}, (151669, 4, False)),
        ("sdar", "qwen3", {"block_size": 16, "mask_token_id": 300}, (300, 16, False)),
        ("a2d-qwen3", "qwen3", {"block_size": 4}, (151669, 4, False)),
        ("Fast_dLLM_Qwen", "qwen2", {}, (151665, 32, True)),
        ("Fast_dLLM_Qwen", "qwen2", {"bd_size": 8}, (151665, 8, True)),
    ],
)
def test_a_published_layout_loads_unchanged(tmp_path, model_type, family, entries, expected):
    folder = tiny_model(tmp_path / "published", family, rope_theta=1000000, **REAL_ROWS)
    plain, ids = AutoModelForCausalLM.from_pretrained(folder), [5, 6, expected[0], 7] * 2
    policy = load(publish(folder, model_type, **entries))
    assert (policy.mask_id, policy.block_size, policy.shift) == expected
    assert not policy.autoregressive
    torch.testing.assert_close(logits(policy, ids), plain_logits(plain, ids))

    save_policy(policy, tmp_path / "out")
    again = load(tmp_path / "out")
    assert (again.mask_id, again.block_size, again.shift) == expected
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path / "out")) is type(plain)


@pytest.mark.parametrize("name", ["Qwen3-0.6B-diffusion-bd3lm-v0.1", "OPDLM-0.6B", "renamed"])
def test_a_folders_name_never_decides_its_block_size(tmp_path, name):
    folder = publish(tiny_model(tmp_path / name), "a2d-qwen3", mask_token_id=259)
    with pytest.raises(UserError, match="does not state its block size.*config.json"):
        load(folder)
    assert load(folder, block_size=8).block_size == 8
    edit_json(folder / "config.json", block_size=16)
    assert load(folder).block_size == 16


def test_dllm_models_are_told_from_opdlm_models_by_hub_id(tmp_path, monkeypatch):
    folder = publish(tiny_model(tmp_path / "model"), "a2d-qwen3")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def cached(name):
        commit = "0" * 40
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / commit)
        return inspect_model(name, commit)

    assert cached("dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1").block_size == 32
    assert cached("divelab/OPDLM-0.6B").block_size == 4
    assert cached("someone/their-copy").block_size == 4


def test_sdars_tokenizer_has_remote_code_and_spells_its_mask_twice(tmp_path):
    folder = publish(tiny_model(tmp_path / "sdar"), "sdar", mask_token_id=259)
    backend = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(backend["model"]["vocab"]))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    added = {token.pop("id"): token for token in backend["added_tokens"]}
    edit_json(
        folder / "tokenizer_config.json",
        added_tokens_decoder=added | {259: {"content": "<|MASK|>", "special": False}},
        auto_map={"AutoTokenizer": ["remote.Tokenizer", None]},
        tokenizer_class="Qwen2Tokenizer",
        mask_token="<MASK>",
    )
    policy = load(folder)
    assert policy.mask_id == policy.tokenizer.mask_token_id == 259
    require_same_tokenizer(policy, load(tiny_model(tmp_path / "teacher")))
    save_policy(policy, tmp_path / "out")
    saved = AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert saved.mask_token_id == 259


def test_a_diffusion_model_is_never_given_an_untrained_mask(tmp_path):
    with pytest.raises(UserError, match="names no usable mask token"):
        load(publish(tiny_model(tmp_path), "sdar"))
