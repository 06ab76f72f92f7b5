import json
import resource
import runpy

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_difrl.errors import UserError
from lit_difrl.policy import inspect_model, save_policy
from tests.policy.helpers import edit_json, load, logits, plain_logits
from tests.tiny import FAMILIES, tiny_model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_folder_loads_here_and_with_transformers_alone(tmp_path, family):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    source = tiny_model(tmp_path / "source", family, rope_parameters=rope)
    policy, folder = load(source, block_size=8, shift=True), tmp_path / "out"
    policy.model.get_input_embeddings().weight.data[policy.mask_id] += 1
    save_policy(policy, folder)

    again = load(folder)
    assert (again.block_size, again.shift, again.autoregressive) == (8, True, False)
    assert (again.mask_id, again.stop_ids) == (policy.mask_id, policy.stop_ids)
    assert torch.equal(logits(again), logits(policy))
    plain = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(plain_logits(plain), logits(policy))
    assert AutoTokenizer.from_pretrained(folder).mask_token_id == policy.mask_id
    card = ModelCard.load(folder / "README.md")
    assert "needs block-diffusion decoding" in card.text and "block-diffusion" in card.data.tags
    assert str(tmp_path).encode() not in b"".join(contents(folder).values())
    assert len({path.stat().st_mode for path in folder.rglob("*.*")}) == 1


def test_shifted_blocks_of_one_are_still_autoregressive(tmp_path):
    save_policy(load(tiny_model(tmp_path / "a")), tmp_path / "diffusion")
    save_policy(load(tmp_path / "diffusion", block_size=1, shift=True), tmp_path / "b")
    assert not (tmp_path / "b/custom_generate").exists()
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "b")
    assert plain.generate(torch.tensor([[5]]), max_new_tokens=1).shape == (1, 2)
    assert inspect_model(str(tmp_path / "b")).autoregressive
    assert "Warning" not in (tmp_path / "b/README.md").read_text()


def test_given_weights_are_checked_and_saved_in_their_dtype(tmp_path):
    policy = load(tiny_model(tmp_path / "a"))
    weights = {name: 2 * weight.bfloat16() for name, weight in policy.whole_weights()}
    save_policy(policy, tmp_path / "b", weights)
    torch.testing.assert_close(load_file(tmp_path / "b/model.safetensors"), weights)
    assert json.loads((tmp_path / "b/config.json").read_text())["dtype"] == "bfloat16"
    with pytest.raises(UserError, match="wrong shape"):
        save_policy(policy, tmp_path / "b", weights | {"model.norm.weight": torch.empty(0)})


def test_parameters_that_share_one_buffer_are_saved(tmp_path):
    policy = load(tiny_model(tmp_path / "a"))
    vector_to_parameters(parameters_to_vector(policy.parameters()), policy.parameters())
    save_policy(policy, tmp_path / "b")
    assert torch.equal(logits(load(tmp_path / "b")), logits(policy))


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"format": 2}, "format 2.*Upgrade"), ({"format": 1, "block_size": 0}, "damaged")],
)
def test_a_newer_or_damaged_format_is_refused(tmp_path, entry, message):
    edit_json(tiny_model(tmp_path) / "config.json", lit_difrl=entry)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


def test_a_failed_save_leaves_the_earlier_model_whole(tmp_path):
    policy, folder = load(tiny_model(tmp_path / "a")), tmp_path / "run/best"
    save_policy(policy, folder, extra_files={"best.json": "1"})
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    policy.head.weight.data += 1
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["model.safetensors"]) // 2, limits[1]))
    try:
        with pytest.raises(UserError, match="Cannot save"):
            save_policy(policy, folder, extra_files={"best.json": "2"})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before and list(folder.parent.iterdir()) == [folder]

    save_policy(policy, folder, extra_files={"best.json": "2"})
    assert (folder / "best.json").read_text() == "2" and list(folder.parent.iterdir()) == [folder]
    assert torch.equal(load(folder).head.weight, policy.head.weight)


def test_a_save_clears_up_after_one_that_was_killed(tmp_path):
    policy, folder = load(tiny_model(tmp_path / "a")), tmp_path / "run/best"
    save_policy(policy, tmp_path / "run/.best.old")
    (tmp_path / "run/.best.partial").mkdir()
    (tmp_path / "run/.best.partial/half").touch()
    save_policy(policy, folder)
    assert list(folder.parent.iterdir()) == [folder] and "half" not in contents(folder)


def test_what_it_did_not_save_is_never_replaced(tmp_path):
    policy, before = load(tiny_model(tmp_path)), contents(tmp_path)
    for target in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(UserError, match="Choose a new folder"):
            save_policy(policy, target)
    assert contents(tmp_path) == before


def test_the_sdar_layout_has_what_its_engines_read(tmp_path):
    source = tiny_model(tmp_path / "a", rope_theta=1e6)
    policy, folder = load(source, block_size=8), tmp_path / "sdar"
    with pytest.warns(match="mask token at 151669"), pytest.warns(match="--dllm-block-length 8"):
        save_policy(policy, folder, format="sdar")
    config = json.loads((folder / "config.json").read_text())
    expected = {
        "model_type": "sdar",
        "architectures": ["SDARForCausalLM"],
        "torch_dtype": "bfloat16",
        "rope_theta": 1e6,
        "rope_scaling": None,
        "block_size": 8,
        "fuse_cross_entropy": False,
        "mask_token_id": policy.mask_id,
    }
    assert {key: config[key] for key in expected} == expected
    module, name = config["auto_map"]["AutoConfig"].split(".")
    read = runpy.run_path(folder / f"{module}.py")[name].from_pretrained(folder)
    assert (read.head_dim, read.rope_theta, read.rope_scaling) == (16, 1e6, None)
    assert read.rope_parameters["rope_theta"] == 1e6
    assert "lm_head.weight" in load_file(folder / "model.safetensors")
    assert torch.equal(logits(load(folder)), logits(policy.bfloat16().float()))


@pytest.mark.filterwarnings("error:.*(SGLang|engines)")
def test_sdars_own_mask_and_block_size_need_no_warning(tmp_path):
    source = tiny_model(tmp_path / "a", vocab_size=151680, hidden_size=8)
    tokenizer = AutoTokenizer.from_pretrained(source)
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    backend["model"]["vocab"] |= {
        token["content"]: token["id"] for token in backend["added_tokens"]
    }
    backend["model"]["vocab"] |= {f"filler{i}": i for i in range(len(tokenizer), 151669)}
    (source / "tokenizer.json").write_text(json.dumps(backend))
    save_policy(load(source), tmp_path / "b", format="sdar")


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {}, "Qwen3's layers"),
        ("qwen3", {"shift": True}, "shift: false"),
        ("qwen3", {"mask_token_id": 7}, "special token"),
    ],
)
def test_sdar_refuses_what_its_engines_would_run_wrongly(tmp_path, family, settings, message):
    policy = load(tiny_model(tmp_path / "a", family), **settings)
    with pytest.raises(UserError, match=message):
        save_policy(policy, tmp_path / "b", format="sdar")
    assert not (tmp_path / "b").exists()
