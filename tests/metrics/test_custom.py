"""What the signature of a user's own metric covers."""

import sys

import pytest

from cplcore.metrics.custom import FunctionMetric

FILES = {
    "own_metric.py": "import json, own_package.scoring\nscore = own_package.scoring.score",
    "own_package/__init__.py": "from .scoring import score",
    "own_package/scoring.py": "from . import scale\ndef score(*texts):\n    from own_helper import WEIGHT",
    "own_package/scale.py": "import own_package",
    "own_helper.py": "WEIGHT = 1",
    "unrelated.py": "",
}


@pytest.mark.parametrize("where", ["own_metric.py", "own_metric", "own_package", "own_package.scoring"])
def test_the_signature_follows_the_files_that_the_metric_imports(tmp_path, monkeypatch, where):
    (tmp_path / "own_package").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]
    for name, text in FILES.items():
        before = FunctionMetric(f"{where}:score").signature
        (tmp_path / name).write_text(f"{text}\nedited = True")
        is_used = name != "unrelated.py" and (name != "own_metric.py" or "metric" in where)
        assert (FunctionMetric(f"{where}:score").signature != before) == is_used, name
