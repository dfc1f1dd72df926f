import gc
from functools import cache

import pytest

from tests.support.local_server import judge_server as server  # noqa: F401
from tests.support.metrics import write_simcse, write_tiny_nllb
from tests.support.tiny_comet import write_tiny_comet


@pytest.fixture(autouse=True, scope="module")
def _quick_garbage_collection():
    """Releasing a model collects garbage. This spares it a walk over all the objects of the imported libraries."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint("kiwi")` is the folder of a small random COMET model. Copy it before you change it."""
    return cache(lambda kind, **changes: write_tiny_comet(tmp_path_factory.mktemp("comet"), kind, **changes))


@pytest.fixture(scope="session")
def nllb(tmp_path_factory):
    return write_tiny_nllb(tmp_path_factory.mktemp("nllb"))


@pytest.fixture(scope="session")
def simcse(tmp_path_factory):
    return write_simcse(tmp_path_factory.mktemp("simcse"))


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    """A spaCy pipeline of rules, so that the tags are known."""
    spacy = pytest.importorskip("spacy")
    nlp, folder = spacy.blank("en"), tmp_path_factory.mktemp("spacy")
    ruler = nlp.add_pipe("attribute_ruler")
    for word, tag in {"ran": "VBD", "slept": "VBD", "runs": "VBZ", "can": "MD"}.items():
        ruler.add([[{"LOWER": word}]], {"TAG": tag})
    names = {"Qiao": "PERSON", "Joe": "PERSON", "Jo": "PERSON", "Wang": "PERSON", "Paris": "GPE", "Monday": "DATE"}
    nlp.add_pipe("entity_ruler").add_patterns([{"label": label, "pattern": name} for name, label in names.items()])
    nlp.to_disk(folder)
    return folder
