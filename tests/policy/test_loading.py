import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_difrl.errors import UserError
from lit_difrl.policy import Lora, PolicyConfig, inspect_model, require_same_tokenizer, save_policy
from tests.policy.helpers import IDS, edit_json, load, logits, plain_logits
from tests.tiny import END_OF_TEXT, FAMILIES, TOKENS, TURN_END, TURN_START, tiny_model

QUESTION = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("block_size", [1, 4])
def test_logits_equal_transformers_under_a_dense_mask(tmp_path, family, block_size):
    policy, ids = load(tiny_model(tmp_path, family)), [5, 77, 3, 13, 258, 200, 1, 9]
    expected = plain_logits(AutoModelForCausalLM.from_pretrained(tmp_path), ids, block_size)
    torch.testing.assert_close(logits(policy, ids, block_size)[:, :TOKENS], expected[:, :TOKENS])


def test_an_autoregressive_model_defaults_to_unshifted_blocks_of_four(tmp_path):
    policy = load(tiny_model(tmp_path, block_size=1024))
    assert (policy.block_size, policy.shift, policy.autoregressive) == (4, False, True)
    assert (policy.context, policy.training) == (2048, False)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("rows", "rows_after"), [(264, 264), (TOKENS, TOKENS + 1)])
def test_a_new_mask_starts_at_the_mean_in_a_spare_or_new_row(tmp_path, rows, rows_after, tied):
    tiny_model(tmp_path, vocab_size=rows, tie_word_embeddings=tied)
    before, policy = load_file(tmp_path / "model.safetensors"), load(tmp_path)
    assert policy.mask_id == policy.tokenizer.mask_token_id == TOKENS
    assert (policy.head.weight is policy.model.get_input_embeddings().weight) == tied
    for name in {"model.embed_tokens.weight", "lm_head.weight"} & before.keys():
        table = policy.model.get_parameter(name)
        assert len(table) == policy.model.config.vocab_size == rows_after
        assert torch.equal(table[:TOKENS], before[name][:TOKENS])
        torch.testing.assert_close(table[TOKENS], before[name][:TOKENS].mean(0))
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), before, rtol=0, atol=0)


def test_a_new_row_widens_the_policy_and_too_few_rows_are_refused(tmp_path):
    assert load(tiny_model(tmp_path / "a", vocab_size=TOKENS)).vocab_size == TOKENS + 1
    folder = tiny_model(tmp_path / "b", vocab_size=TOKENS)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<more>"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(UserError, match=f"{TOKENS + 1} tokens, but the model embeds only {TOKENS}"):
        load(folder)


def test_the_mask_is_the_checkpoints_then_the_settings_and_never_the_pad(tmp_path):
    tiny_model(tmp_path)
    assert load(tmp_path, mask_token_id=262).mask_id == 262
    for unusable in (END_OF_TEXT, TURN_END, 264):
        with pytest.raises(UserError, match="neither the pad token nor a stop"):
            load(tmp_path, mask_token_id=unusable)
    edit_json(tmp_path / "tokenizer_config.json", mask_token="<|endoftext|>")
    assert load(tmp_path).mask_id == TOKENS
    edit_json(tmp_path / "config.json", mask_token_id=261)
    assert load(tmp_path).mask_id == 261
    with pytest.raises(UserError, match="its own mask token, 261"):
        load(tmp_path, mask_token_id=262)


@pytest.mark.parametrize(
    ("listed", "expected"),
    [([7, END_OF_TEXT, TURN_END], (TURN_END, 7, END_OF_TEXT)), (7, (TURN_END, 7))],
)
def test_every_stop_token_is_kept_with_the_turns_end_first(tmp_path, listed, expected):
    edit_json(tiny_model(tmp_path) / "generation_config.json", eos_token_id=listed)
    assert load(tmp_path).stop_ids == expected


def test_a_pad_token_that_is_a_chat_marker_gets_a_gradient(tmp_path):
    policy = load(tiny_model(tmp_path, "llama"))
    assert policy.model.config.pad_token_id == TURN_END
    logits(policy).square().sum().backward()
    assert policy.model.get_input_embeddings().weight.grad[TURN_END].any()


@pytest.mark.parametrize("lora", [None, Lora()])
def test_loading_is_silent_and_independent_of_the_seed(tmp_path, capfd, lora):
    tiny_model(tmp_path, "llama")
    loaded = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        loaded.append(load(tmp_path, lora=lora).state_dict())
        assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(*loaded, rtol=0, atol=0)
    assert capfd.readouterr() == ("", "")


def test_rotary_frequencies_stay_exact_in_bf16(tmp_path):
    policy = load(tiny_model(tmp_path))
    exact = policy.model.model.rotary_emb.inv_freq.clone()
    assert not torch.equal(exact.bfloat16().float(), exact)
    copied = policy.plain_copy(torch.bfloat16)
    torch.nn.ModuleList([policy]).to(torch.bfloat16).bfloat16()
    for cast in (policy, copied):
        assert cast.dtype == logits(cast).dtype == torch.bfloat16
        torch.testing.assert_close(cast.model.model.rotary_emb.inv_freq, exact, rtol=0, atol=0)


@pytest.mark.parametrize("lora", [None, Lora()])
def test_gradient_checkpointing_recomputes_and_changes_no_gradient(tmp_path, lora):
    tiny_model(tmp_path)
    gradients, calls = [], []
    for enabled in (False, True):
        policy = load(tmp_path, gradient_checkpointing=enabled, lora=lora).train()
        policy.model.model.layers[0].mlp.register_forward_pre_hook(
            lambda *_, enabled=enabled: calls.append(enabled)
        )
        logits(policy).square().mean().backward()
        gradients.append({n: p.grad for n, p in policy.named_parameters() if p.requires_grad})
    assert calls == [False, True, True]
    torch.testing.assert_close(*gradients)


def test_the_forward_compiles_as_one_graph(tmp_path):
    policy = load(tiny_model(tmp_path))
    inputs = torch.tensor(IDS), torch.arange(len(IDS)), lambda layer, query, *_: query
    compiled = torch.compile(policy, fullgraph=True, backend="eager")
    with torch.no_grad():
        torch.testing.assert_close(compiled(*inputs), policy(*inputs))


def test_the_head_lends_its_weight_inside_its_own_call(tmp_path):
    head, hidden = load(tiny_model(tmp_path)).head, torch.ones(3, 32)
    torch.testing.assert_close(head(hidden, lambda x, w: x @ w[:5].T), head(hidden)[:, :5])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"model_type": "t5"}, "'t5', which is not supported"),
        ({"model_type": "llada"}, "layers of LLaDA-8B .* block_type must be llama"),
        ({"model_type": "llada2_moe"}, "not valid: it lacks 'num_experts'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"dual_chunk_attention_config": {"chunk_size": 8192}}, "attention has dual_chunk"),
        ({"hidden_size": "wide"}, "config.json .* is not valid"),
    ],
)
def test_what_cannot_be_served_is_refused_from_the_config_alone(tmp_path, entries, message):
    edit_json(tiny_model(tmp_path) / "config.json", **entries)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match=message):
        inspect_model(str(tmp_path))


def test_yarn_extends_the_context(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    edit_json(tiny_model(tmp_path) / "config.json", rope_scaling=scaling)
    assert inspect_model(str(tmp_path)).context == 8192


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("model.norm.weight"), r"1 missing \(model.norm.weight\)"),
        (lambda w: w.pop("lm_head.weight"), r"1 missing \(lm_head.weight\)"),
        (lambda w: w.update({"value.weight": torch.ones(1)}), r"1 unexpected \(value.weight\)"),
        (lambda w: w.update({"model.norm.weight": torch.ones(3)}), "1 of the wrong shape"),
    ],
)
def test_tensors_that_do_not_match_are_an_error(tmp_path, change, message):
    weights = load_file(tiny_model(tmp_path, "qwen2") / "model.safetensors")
    change(weights)
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("file", "kept_bytes", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", 20, "Cannot read .*config.json"),
        ("model.safetensors", None, "Cannot read the weights"),
        ("model.safetensors", 5000, "Cannot read the weights"),
        ("tokenizer.json", None, "tokenizer"),
        ("tokenizer.json", 20, "tokenizer"),
    ],
)
@pytest.mark.parametrize("family", ["qwen2", "llama"])
def test_a_missing_or_cut_file_is_named(tmp_path, family, file, kept_bytes, message):
    path = tiny_model(tmp_path, family) / file
    path.unlink() if kept_bytes is None else os.truncate(path, kept_bytes)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


def test_a_wrong_folder_says_what_was_meant(tmp_path):
    tiny_model(tmp_path / "best")
    (tmp_path / "last.ckpt").touch()
    for name, message in [("", "mean .*best"), ("last.ckpt", "export"), ("no", "does not exist")]:
        with pytest.raises(UserError, match=message):
            inspect_model(str(tmp_path / name))


def test_an_uncached_hub_id_is_named_when_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="nobody/nothing is not a folder and is not cached"):
        inspect_model("nobody/nothing")


def test_a_missing_chat_template_falls_back_to_plain_text(tmp_path):
    (tiny_model(tmp_path) / "chat_template.jinja").unlink()
    with pytest.warns(UserWarning, match="no chat template"):
        policy = load(tmp_path)
    assert policy.tokenizer.apply_chat_template(QUESTION, tokenize=False) == "Hi\n\n"


def test_a_chat_template_replaces_the_tokenizers_and_is_saved(tmp_path):
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    save_policy(load(tiny_model(tmp_path / "a"), chat_template=template), tmp_path / "b")
    saved = AutoTokenizer.from_pretrained(tmp_path / "b")
    assert saved.apply_chat_template(QUESTION, tokenize=False) == "[Hi]"
    for bad, message in [("{% for", "does not render"), ("chat.jinja", "not a file name")]:
        with pytest.raises(UserError, match=message):
            load(tmp_path / "a", chat_template=bad)


def test_tokenizers_must_agree_but_for_their_masks(tmp_path):
    student = load(tiny_model(tmp_path / "student"))
    require_same_tokenizer(student, load(tiny_model(tmp_path / "narrow", "llama")))
    require_same_tokenizer(student, load(tiny_model(tmp_path / "wide", vocab_size=300)))
    require_same_tokenizer(student, load(tmp_path / "wide", mask_token_id=290))
    for file in tiny_model(tmp_path / "other").glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<|im_start|>", "<s>"))
    with pytest.raises(UserError, match=f"id {TURN_START} is .*im_start.* and '<s>'"):
        require_same_tokenizer(student, load(tmp_path / "other"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PolicyConfig("x", block_size=0), "block_size"),
        (lambda: PolicyConfig(""), "name"),
        (lambda: Lora(rank=0, alpha=0), "rank.*alpha"),
        (lambda: Lora(targets=["lm_head"]), "targets"),
    ],
)
def test_impossible_settings_are_named(build, message):
    with pytest.raises(UserError, match=message):
        build()
