import sys

import pytest

from tests.runs import Run


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """Two steps under LoRA. Tests leave its training state as it is."""
    settings = {"trainer.max_steps": 2, "model.policy.lora": {"rank": 2}}
    run = Run(tmp_path_factory.mktemp("finished"), settings)
    run.fit()
    return run


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())
    return Run(tmp_path)
