from functools import partial

import pytest


@pytest.fixture(scope="session")
def tiny(tiny):
    """These tests sample pairs, so their models must end some answers."""
    return partial(tiny, terse=True)
