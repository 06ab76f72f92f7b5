import pytest

from tests.evaluation.helpers import Lab
from tests.tiny import tiny_model


@pytest.fixture(scope="package")
def lab_model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def lab(lab_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_DIFRL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that a run's seed is undone after the test
    return Lab(lab_model, tmp_path)
