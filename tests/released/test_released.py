"""What a release offered still binds, and what it wrote still opens. `record.py` makes the data."""

import json
import pkgutil
import tarfile
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from lit_difrl import DiffusionRL
from tests.released.record import GENERATE, HUB, command, parameters
from tests.runs import lit_difrl

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(HERE.glob("*/*.tar.xz")), ids=lambda p: f"{p.parent.name}-{p.name}")
def case(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for name, value in HUB.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, name, value)  # this process has read its environment
    return request.param.name


def succeeds(*arguments):
    code, output = lit_difrl(*arguments)
    assert code == 0, output
    return output


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def responses(folder):
    lines = [x for p in sorted(Path(folder).glob("samples/*")) for x in p.read_bytes().splitlines()]
    return [(row["step"], row["id"], row["response"]) for row in map(json.loads, lines)]


@pytest.mark.parametrize(
    "path", sorted(HERE.glob("*/signatures.json")), ids=lambda p: p.parent.name
)
def test_every_released_call_still_binds(path):
    for name, released in json.loads(path.read_text()).items():
        today = parameters(pkgutil.resolve_name(name))
        places = [[p[0] for p in x if p[1].startswith("POSITIONAL")] for x in (released, today)]
        assert places[1][: len(places[0])] == places[0], name
        assert {p[0] for p in today} >= {p[0] for p in released}, name
        assert {p[0] for p in today if p[2]} <= {p[0] for p in released if p[2]}, name


def test_a_stopped_run_ends_as_it_did_in_the_release(case):
    run = command if case.startswith("zero3") else succeeds  # ranks need a process of their own
    run("fit", "--config", "run/config.yaml", "--ckpt_path", "last", "--stopping.at_step", "null")
    torch.testing.assert_close(weights("run/final"), weights("finished/final"), rtol=0, atol=2e-5)
    assert responses("run") == responses("finished") != []


def test_its_checkpoint_loads_as_a_module(case):
    module = DiffusionRL.load_from_checkpoint("run/checkpoints/step-000002.ckpt")
    torch.testing.assert_close(dict(module.policy.whole_weights()), weights("run/final"))


def test_its_folders_are_exported_reported_and_generated_from(case):
    succeeds("export", "run/checkpoints/step-000002.ckpt", "exported")
    torch.testing.assert_close(weights("exported"), weights("run/final"))
    succeeds("report", "run", "finished")
    assert "eval/accuracy" in Path("report.html").read_text()
    output, expected = succeeds(*GENERATE), json.loads(Path("generated.json").read_text())
    assert json.loads(output[output.index("{") :]).items() >= expected.items()
