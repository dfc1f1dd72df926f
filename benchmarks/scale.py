"""How do the time and peak memory of `cpl train` and `cpl sample` grow with ten times the data?

    python -m benchmarks.scale --pairs PAIRS --candidates CANDIDATES

The real commands run on a tiny random model with a real tokenizer, so that the data's share of the cost shows.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.support import harness, models
from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.runtime.files import json_line, write_json, write_lines
from cplcore.runtime.text import read_json_object

_TEXTS = ("doc", "src", "ref", "chosen_prompt", "chosen", "rejected_prompt", "rejected")


def write_tiny_model(folder: Path) -> None:
    base = local_folder(models.SMALL_REAL_MODEL, SMALL_FILES)
    shape = models.SHAPES["tiny"] | {"vocab_size": read_json_object(base / "config.json")["vocab_size"]}
    models.write_random_model(folder, shape)
    # A candidate that is cut off is never chosen, so this model must stop soon.
    write_json(folder / "generation_config.json", {"eos_token_id": list(range(0, shape["vocab_size"], 6))})
    for file in base.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)


def distinct_copies(path: Path, keys: set[str] | None = None) -> Iterator[str]:
    """Yield the file's rows without end, each round with other texts, so that no cache gains from the repetition."""
    rows = [{k: v for k, v in row.items() if not keys or k in keys} for row in harness.read_jsonl(path)]
    for number in count():
        for row in rows:
            yield json_line({key: f"{value} {number}" if key in _TEXTS else value for key, value in row.items()})


def measure(command: str, data: Path, folder: Path) -> dict[str, Any]:
    out = data.with_suffix("")
    words = [*command.split(), "--device", "cpu", "--model", folder / "model", "--data", data, "--out", out]
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "cplcore", *map(str, words)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"cpl {command} failed")
    row = {"file_mb": data.stat().st_size / 1e6, "seconds": time.perf_counter() - started}
    row["peak_mb"] = usage.ru_maxrss * 1024 / 1e6
    if (out / "metrics.jsonl").is_file():
        steps = harness.read_jsonl(out / "metrics.jsonl")
        row["tokens_per_second"] = statistics.median(step["tokens_per_second"] for step in steps)
    return row


def main() -> None:
    parser = harness.make_parser(__doc__, "runs/benchmarks/scale.json")
    parser.add_argument("--pairs", type=Path, required=True, help="a pairs file, repeated to the sizes below")
    parser.add_argument("--candidates", type=Path, required=True, help="a candidates file, for its sentences")
    parser.add_argument("--pair-count", type=int, default=16_506, help="the smaller size (the paper's En-De)")
    parser.add_argument("--sentences", type=int, default=500, help="the smaller size")
    arguments = parser.parse_args()

    train = "train --objective cpl --max-steps 5"
    sample = "sample --src-lang en --tgt-lang de --metric chrf --max-new-tokens 4 --min-words 0 --min-score=-1"
    jobs = [
        (train, arguments.pair_count, arguments.pairs, None),
        (sample, arguments.sentences, arguments.candidates, {"doc", "src", "ref"}),
    ]
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tiny_model(folder / "model")
        for command, size, source, keys in jobs:
            for lines in (size, 10 * size):
                data = folder / f"{len(rows)}.jsonl"
                write_lines(data, islice(distinct_copies(source, keys), lines))
                rows.append({"command": command.split()[0], "lines": lines} | measure(command, data, folder))
    harness.write_result(arguments.out, harness.describe_machine(harness.CPU) | {"runs": rows})
    print(tabulate(rows, "keys", floatfmt=".1f"))


if __name__ == "__main__":
    main()
