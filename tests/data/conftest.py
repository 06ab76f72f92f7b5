import pytest

from lit_difrl.rewards import GraderPool
from tests.tiny import tiny_tokenizer


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIT_DIFRL_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="package")
def pool():
    with GraderPool(1) as graders:
        yield graders


@pytest.fixture(scope="package")
def tokenizer():
    return tiny_tokenizer()
