import pytest


@pytest.fixture(autouse=True)
def _seeds_are_reset(determinism):
    return
