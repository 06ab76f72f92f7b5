import pytest

from tests.tiny import FAMILIES, tiny_model


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A tiny model of each family. Tests must not change them."""
    return {family: tiny_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}
