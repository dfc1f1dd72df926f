import pytest

from tests.support.commands import write_jsonl
from tests.support.oracle import example_pairs


@pytest.fixture
def job(tiny, tmp_path):
    """The options of a `cpl train` of one step."""
    data = write_jsonl(tmp_path / "pairs.jsonl", example_pairs(2))
    return {"objective": "cpl", "model": tiny(), "data": data, "out": tmp_path / "out", "max_steps": 1}
