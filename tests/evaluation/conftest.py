"""Fixtures of the evaluation tests."""

import pytest

from tests.support.evaluation import demo_rows, write_text


@pytest.fixture
def files(tmp_path):
    """The demo's test set with two systems' outputs: each column as a list, and as a text file."""
    rows = demo_rows()
    columns = {key: [row[key] for row in rows] for key in ("doc", "src", "ref")}
    columns["hyp"] = [" ".join(text.split()[number % 3 :]) for number, text in enumerate(columns["ref"])]
    columns["other"] = [text.replace("e", "a") for text in columns["ref"]]
    return columns, {name: write_text(tmp_path / f"{name}.txt", lines) for name, lines in columns.items()}
