import pytest

from tests.support.oracle import write_peft_adapter


@pytest.fixture(scope="session")
def peft_adapter(tiny, tmp_path_factory):
    """The folder of an adapter that peft wrote for `tiny()`. A test that edits it must copy it first."""
    return write_peft_adapter(tiny(), tmp_path_factory.mktemp("adapter"))
