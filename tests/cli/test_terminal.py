"""Bad input gets one line that names its cause, once, and before anything is written."""

import json

import pytest

from tests.support.commands import finish, start, write_jsonl
from tests.support.oracle import example_pairs
from tests.support.tiny_models import DEMO


@pytest.mark.slow
def test_a_real_process_prints_one_line(job, tmp_path):
    printed = finish(start("train", **job | {"data": tmp_path / "absent.jsonl"}), 2)
    assert len(printed.splitlines()) == 1 and printed.startswith(f"error: {tmp_path / 'absent.jsonl'}: ")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"doc": "d", "index": ', "JSON"),
        (json.dumps({k: v for k, v in example_pairs(1)[0].items() if k != "rejected"}), "rejected"),
        (json.dumps(example_pairs(1)[0] | {"kind": "crossed"}), "kind"),
        (json.dumps(example_pairs(1)[0] | {"chosen": None}), "chosen"),
    ],
)
def test_a_malformed_line_is_named(cpl, job, line, cause):
    four_pairs = write_jsonl(job["data"], example_pairs(1)).read_text()
    job["data"].write_text(four_pairs + line + "\n")
    error = cpl.fails("train", **job)
    assert f"{job['data']}:5: " in error and cause in error and not job["out"].exists()


def test_an_output_folder_that_cannot_be_made(cpl, job):
    assert "cannot write" in cpl.fails("train", **job | {"out": job["data"] / "inside a file"})


def test_a_structured_file_is_not_learned_as_plain_text(cpl, tiny, tmp_path):
    assert "is JSON, where plain text" in cpl.fails(
        "train", objective="lm", model=tiny(), data=DEMO["sft"], out=tmp_path
    )


SLOW_FIRST_RANK = "import os, time; time.sleep(8 * (os.environ['RANK'] == '0'))"
ONE_RANK_FAILS = """
import os, time
from cplcore.runtime.errors import UserError
from cplcore.training.trainer import Trainer
if os.environ["RANK"] == "1":
    def fail(*_, **__):
        time.sleep(2)
        raise {}("only rank 1's")
    Trainer.launch = fail
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "prelude", "message"),
    [
        ({"epochs": "many"}, None, "error: "),
        ({"max_length": 5}, None, "error: "),
        ({"epochs": "many"}, SLOW_FIRST_RANK, "error: "),
        ({}, ONE_RANK_FAILS.format("UserError"), "error: only rank 1's"),
        ({}, ONE_RANK_FAILS.format("KeyError"), 'KeyError: "only rank 1\'s"'),
    ],
    ids=["a flag", "the data", "with rank 0 late", "one rank's", "a bug"],
)
def test_an_error_is_printed_once(job, change, prelude, message):
    printed = finish(start("train", ranks=3, prelude=prelude, **job | change, device="cpu"), None)
    assert sum(line.lstrip().startswith(message) for line in printed.splitlines()) == 1, printed
    assert "Connection" not in printed
