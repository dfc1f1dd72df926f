"""What the signature of a user's metric covers."""

import sys

import pytest

from cplcore.metrics.custom import FunctionMetric

FILES = {
    "user_metric.py": "import json, user_package.scoring\nscore = user_package.scoring.score",
    "user_package/__init__.py": "from .scoring import score",
    "user_package/scoring.py": "from . import scale\ndef score(*texts):\n    from user_helper import WEIGHT",
    "user_package/scale.py": "import user_package",
    "user_helper.py": "WEIGHT = 1",
    "unrelated.py": "",
}


@pytest.mark.parametrize("location", ["user_metric.py", "user_metric", "user_package", "user_package.scoring"])
def test_the_signature_follows_the_files_that_the_metric_imports(tmp_path, monkeypatch, location):
    (tmp_path / "user_package").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]
    for name, text in FILES.items():
        before = FunctionMetric(f"{location}:score").signature
        (tmp_path / name).write_text(f"{text}\nedited = True")
        is_used = name != "unrelated.py" and (name != "user_metric.py" or "metric" in location)
        assert (FunctionMetric(f"{location}:score").signature != before) == is_used, name
