"""docs/python.md: its examples, with a tiny model in place of the Hub's, and its list of names."""

import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

import lit_difrl
from lit_difrl.policy import load_policy
from tests.tiny import tiny_model

MANUAL = (Path(__file__).parents[1] / "docs/python.md").read_text()
GENERATE, TRAIN, HABITS = re.findall(r"```python\n(.*?)```", MANUAL, re.S)


@pytest.fixture
def with_tiny_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIT_DIFRL_CACHE", str(tmp_path / "cache"))
    tiny_model(tmp_path / "tiny")
    return lambda example: example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny")


def test_the_import_needs_no_torch_and_generating_no_lightning(with_tiny_model):
    script = [
        "import sys, lit_difrl; assert 'torch' not in sys.modules",
        with_tiny_model(GENERATE),
        "assert not {'lightning', 'deepspeed', 'peft'} & sys.modules.keys()",
    ]
    command, utf8 = [sys.executable, "-c", "\n".join(script)], {"PYTHONIOENCODING": "utf-8"}
    printed = subprocess.check_output(command, env=os.environ | utf8).decode()
    [expected] = lit_difrl.load("tiny").generate(
        "What is the capital of Norway?", temperature=0.0, max_new_tokens=16
    )
    assert expected.text and printed == f"{expected.text}\n"


def test_training_with_a_stock_callback_leaves_a_model_that_loads(with_tiny_model):
    exec(with_tiny_model(TRAIN), names := {})
    assert names["trainer"].global_step == 4  # a random model's second score is no better
    student, start = lit_difrl.load("student", device="cpu").policy, load_policy(names["policy"])
    assert student.block_size == 4
    assert torch.equal(student.head.weight, names["model"].policy.head.weight.cpu())
    assert not torch.equal(student.head.weight, start.head.weight)


def test_the_lightning_habits_run_as_written(with_tiny_model, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path))
    imports = TRAIN[: TRAIN.index("policy =")]
    exec(imports + with_tiny_model(HABITS), names := {})
    assert names["scores"][0]["test/sums/greedy/samples"] == 1
    assert len(names["batches"][0]) == 2


def test_every_listed_name_exists_and_every_export_is_listed():
    rows = re.findall(r"^\| `(lit_difrl[\w.]*)` \|(.*)\|$", MANUAL, re.M)
    listed = {module: set(re.findall(r"`(\w+)`", cell.split(":")[-1])) for module, cell in rows}
    for module, names in listed.items():
        assert [name for name in names if not hasattr(import_module(module), name)] == []
    for module in ("lit_difrl", "lit_difrl.objectives", "lit_difrl.callbacks"):
        assert listed[module] == set(import_module(module).__all__)
    assert set(lit_difrl.__all__) <= set(dir(lit_difrl)) and not hasattr(lit_difrl, "Policy")
