from functools import partial

import pytest

from tests.support.commands import QUICK_STAGES, read_jsonl, write_jsonl
from tests.support.tiny_models import DEMO


@pytest.fixture(scope="session")
def tiny(tiny):
    """These tests sample pairs, so their models must end some answers."""
    return partial(tiny, terse=True)


@pytest.fixture
def demo(tiny, tmp_path):
    """The demo's options for `cpl run`, shrunk, with a test set that may be edited."""
    test = write_jsonl(tmp_path / "test.jsonl", read_jsonl(DEMO["test"])[2:6])
    changes = [f"model={tiny()}", *QUICK_STAGES, "sample.min_words=0", "sample.min_score=-9", "save_every=1"]
    return {"set": changes + [f"eval-{name}.data={test}" for name in ("base", "sft", "cpl")], "out": tmp_path / "out"}
