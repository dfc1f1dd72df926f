import gc
import os
from functools import cache
from importlib import metadata

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import triton_on_a_cpu

triton_on_a_cpu.start()
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

collect_ignore = [] if list(metadata.distributions(name="trl")) else ["peers"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """Unloading a model collects garbage, which is slow if that walks all that the tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("qwen3")` is the folder of a small random checkpoint of that family, written by transformers.

    Pairs can be sampled only from one that is `terse`.
    """
    from tests.support.tiny_models import make_terse, write_tiny_model

    folders = {}

    def folder(family="qwen3", terse=False):
        if (family, terse) not in folders:
            written = write_tiny_model(tmp_path_factory.mktemp(family), family)
            folders[family, terse] = make_terse(written) if terse else written
        return folders[family, terse]

    return folder


@pytest.fixture(scope="session")
def translator(tmp_path_factory):
    """`translator("nllb")` is the folder of a small random encoder-decoder. A hub's name stays as it is."""
    from tests.support.translators import write_translator

    return cache(lambda name: name if "/" in name else write_translator(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def cpl(capsys):
    """Runs the command line in this process: `cpl("train", max_steps=1)`. `cpl.fails(...)` returns the error."""
    from tests.support.commands import InProcess

    return InProcess(capsys)
