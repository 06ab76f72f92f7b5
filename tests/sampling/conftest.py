import pytest

from tests.sampling.helpers import load
from tests.tiny import FAMILIES, tiny_model


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {family: tiny_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture
def policy(folders):
    return load(folders["qwen3"])
