import pytest

from tests.sampling.helpers import load


@pytest.fixture
def policy(folders):
    return load(folders["qwen3"])
