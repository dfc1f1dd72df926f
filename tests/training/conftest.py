import pytest

from tests.support.training import short_job


@pytest.fixture
def job(tiny, tmp_path):
    return short_job(tiny(), tmp_path)
