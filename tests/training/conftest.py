import pytest

from tests.support.commands import write_jsonl
from tests.support.oracle import example_pairs


@pytest.fixture
def job(tiny, tmp_path):
    """Options for a short CPL run on a tiny model: 25 pairs of 10 sentences."""
    data = write_jsonl(tmp_path / "pairs.jsonl", example_pairs(10)[:25])
    return {"objective": "cpl", "model": tiny(), "data": data, "batch_size": 8, "lr": 0.003, "device": "cpu"}
