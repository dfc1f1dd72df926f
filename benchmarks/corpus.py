"""Time and memory of `cpl corpus` on a generated, gzipped file in News Commentary's layout, at two sizes."""

import argparse
import gzip
import os
import random
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import describe_machine, peak_extra_bytes, write_json
from cplcore.cli.options import CorpusOptions
from cplcore.recipes.pipeline import run

CPU = torch.device("cpu")
DOCUMENT_LINES = 40  # the last one parts it from the next


def write_corpus(path: Path, lines: int) -> int:
    """Return the unpacked size. Each side of a row has 22 random words."""
    chance = random.Random(0)
    words = ["".join(chance.choices("aeiouäbdfghklmnrst", k=chance.randint(2, 9))) for _ in range(5000)]

    def side() -> str:
        return " ".join(chance.choices(words, k=22))

    block = "".join("".join(f"{side()}\t{side()}\n" for _ in range(DOCUMENT_LINES - 1)) + "\t\n" for _ in range(100))
    copies = lines // (100 * DOCUMENT_LINES)
    path.write_bytes(gzip.compress(block.encode()) * copies)
    return len(block.encode()) * copies


def measure(path: Path, lines: int) -> dict[str, Any]:
    size = write_corpus(path, lines)
    options = CorpusOptions(data=[str(path)], src_lang="en", tgt_lang="de")
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        start, cpu_start = time.perf_counter(), time.process_time()
        extra = peak_extra_bytes(lambda: run(options), CPU)
        times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    return {"lines": lines, "unpacked_bytes": size, **times, "peak_extra_bytes": extra}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, nargs="+", default=[400_000, 4_000_000])
    parser.add_argument("--out", type=Path, default="runs/benchmarks/corpus.json")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs = [measure(Path(folder) / "generated.de-en.tsv.gz", lines) for lines in arguments.lines]
    print(*runs, sep="\n")
    write_json(arguments.out, describe_machine(CPU) | {"runs": runs})


if __name__ == "__main__":
    main()
