"""A saved folder in transformers alone."""

import json
import os
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import lit_difrl
from lit_difrl.policy import save_policy
from lit_difrl.policy.custom_generate import DEFAULTS, generate
from lit_difrl.sampling import Decoding, Request
from tests.policy.helpers import edit_json, load
from tests.tiny import tiny_model

MODELS = {
    "qwen3": {"block_size": 4},
    "qwen2": {"block_size": 4, "shift": True},
    "llama": {"block_size": 3, "shift": True},
}
PROMPTS = [list(range(40 + n, 40 + 2 * n)) for n in (1, 3, 4, 6, 8, 13)] + [[5, 259, 7]]
DECODINGS = [
    {},
    {"unmasking": "static", "steps_per_block": 2},
    {"unmasking": "dynamic", "threshold": 0.04},
    {"unmasking": "sequential", "steps_per_block": 3},
    {"unmasking": "entropy", "entropy_bound": 10.0},
    {"block_size": 5},
]
STOPS = [258, 256, *range(0, 256, 20)]  # so many that a random model meets one
ELSEWHERE = """
import contextlib, io, json, os, re, sys
sys.modules["lit_difrl"] = None  # importing it now fails
import torch
from transformers import AutoModelForCausalLM, pipeline

folders, prompts, decodings = json.load(sys.stdin)
ids = torch.tensor([[256] * (13 - len(p)) + p for p in prompts])
results = {}
for folder in folders:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    batch = {"input_ids": ids, "attention_mask": ids != 256, "max_new_tokens": 14}
    found = results[folder] = {}
    found["batches"] = [model.generate(**batch, **d)[:, 13:].tolist() for d in decodings]
    found["alone"] = model.generate(ids[:1, -1:], max_new_tokens=14)[0, 1:].tolist()
    stock = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    named = stock.generate(**batch, custom_generate=folder, trust_remote_code=True)
    found["named"] = named[:, 13:].tolist()
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(re.search("```python(.*?)```", open("README.md").read(), re.S)[1], {})
    found["card"] = printed.getvalue()
    chat = [{"role": "user", "content": "What is 12 times 7?"}]
    piped = pipeline("text-generation", folder, trust_remote_code=True)
    (answer,) = piped(chat, max_new_tokens=64, do_sample=False)
    found["pipeline"] = answer["generated_text"][-1]["content"]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    for family, settings in MODELS.items():
        policy = load(tiny_model(root / "source", family, eos_token_id=STOPS), **settings)
        policy.head.weight.data[policy.mask_id] *= 50  # it would often be the likeliest
        save_policy(policy, root / family)
    return {family: str(root / family) for family in MODELS}


def test_without_lit_difrl_transformers_gives_our_greedy_tokens(saved, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", ELSEWHERE],
        input=json.dumps([list(saved.values()), PROMPTS, DECODINGS]),
        env=os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    endings = set()
    for folder, found in json.loads(done.stdout).items():
        ours = lit_difrl.load(folder)
        for decoding, batch in zip(DECODINGS, found["batches"], strict=True):
            greedy = Decoding(max_new_tokens=14, temperature=0, **decoding)
            expected = ours.engine.generate([Request(prompt) for prompt in PROMPTS], greedy)
            pad = [ours.policy.model.generation_config.pad_token_id] * len(batch[0])
            assert batch == [t.token_ids[: t.length] + pad[t.length :] for t in expected], decoding
            endings |= {t.stop_reason for t in expected}
        usual = found["batches"][0]
        assert all(batch != usual for batch in found["batches"][1:])
        assert found["named"] == usual and found["alone"] == usual[0][: len(found["alone"])]
        (answer,) = ours.generate("What is 12 times 7?", max_new_tokens=64, temperature=0)
        ids = answer.token_ids[: answer.length]
        text = ours.policy.tokenizer.decode(ids, skip_special_tokens=True)
        assert (found["card"], found["pipeline"]) == (text + "\n", text)
    assert endings == {"length", "stop_token"}


def test_without_trust_the_weights_load_and_generate_says_what_to_do(saved):
    model, ids = AutoModelForCausalLM.from_pretrained(saved["qwen3"]), torch.tensor([[5, 6]])
    for arguments in ({}, {"do_sample": True}, {"generation_config": GenerationConfig()}):
        with pytest.raises(ValueError, match="BLOCK-DIFFUSION MODEL.*trust_remote_code=True"):
            model.generate(ids, **arguments)
    assert model.generate(ids, max_new_tokens=1, sequence_bias=None).shape == (1, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_beams": 2, "streamer": object()}, "cannot honour num_beams, streamer"),
        ({"generation_config": GenerationConfig(repetition_penalty=1.2)}, "repetition_penalty"),
        ({"temperature": 0.7}, "needs do_sample"),
        ({"steps_per_block": 5, "unmasking": "random"}, "unmasking must.*steps_per_block must"),
        ({"attention_mask": torch.zeros(1, 2)}, "empty"),
    ],
)
def test_what_it_cannot_honour_is_refused(saved, arguments, message):
    model = AutoModelForCausalLM.from_pretrained(saved["qwen3"])
    with pytest.raises(ValueError, match=message):
        generate(torch.tensor([[5, 6]]), model=model, **arguments)


def test_it_samples_from_the_filtered_distribution(saved):
    model, ids = AutoModelForCausalLM.from_pretrained(saved["qwen2"]), torch.tensor([[5, 6, 7, 8]])
    logits = model(ids, attention_mask=torch.zeros(1, 1, 4, 4)).logits[0, -1].detach()
    logits[model.config.mask_token_id] = -torch.inf
    top, tokens = (logits / 0.5).softmax(-1).topk(3)
    settings = {"do_sample": True, "temperature": 0.5, "top_k": 3, "steps_per_block": 1}
    torch.manual_seed(0)
    drawn = generate(ids.repeat(2000, 1), model=model, max_new_tokens=1, **settings)[:, -1]
    shares = (drawn[:, None] == tokens).float().mean(0)
    torch.testing.assert_close(shares, top / top.sum(), atol=0.04, rtol=0)
    drawn = generate(ids.repeat(20, 1), model=model, max_new_tokens=1, top_p=0.01, **settings)
    assert (drawn[:, -1] == tokens[0]).all()


def test_its_defaults_are_ours():
    ours = asdict(Decoding()) | {"top_k": 0}
    assert all(DEFAULTS[name] == ours[name] for name in DEFAULTS.keys() & ours)


def test_a_folder_from_before_custom_generate_gains_it_on_export(tmp_path):
    old = {"format": 1, "block_size": 4, "shift": False}
    edit_json(tiny_model(tmp_path / "old") / "config.json", lit_difrl=old, mask_token_id=259)
    save_policy(load(tmp_path / "old"), tmp_path / "new")
    assert (tmp_path / "new/custom_generate/generate.py").is_file()
