import pytest

from lit_difrl.rewards import GraderPool


@pytest.fixture(scope="module")
def pool():
    with GraderPool(1) as shared:
        yield shared
