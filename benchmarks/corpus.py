"""How fast is a corpus read, and in how much memory? Run `cpl corpus` on a generated, gzipped file at two sizes.

python -m benchmarks.corpus
"""

import gzip
import os
import random
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from benchmarks.support import harness
from cplcore import cli

DOCUMENT_LINES = 40  # with the blank one that ends the document
BLOCK_DOCUMENTS = 100  # the file repeats one block


def write_corpus(path: Path, lines: int) -> int:
    """Write rows of 22 random words a side, in News Commentary's layout. Return the unpacked size."""
    rng = random.Random(0)
    words = ["".join(rng.choices("aeiouäbdfghklmnrst", k=rng.randint(2, 9))) for _ in range(5000)]

    def sentence() -> str:
        return " ".join(rng.choices(words, k=22))

    def document() -> str:
        return "".join(f"{sentence()}\t{sentence()}\n" for _ in range(DOCUMENT_LINES - 1)) + "\t\n"

    block = "".join(document() for _ in range(BLOCK_DOCUMENTS))
    copies = lines // (BLOCK_DOCUMENTS * DOCUMENT_LINES)
    path.write_bytes(gzip.compress(block.encode()) * copies)
    return len(block.encode()) * copies


def run_command(path: Path) -> None:
    if cli.main(["corpus", str(path), "--src-lang", "en", "--tgt-lang", "de"]):
        raise SystemExit("cpl corpus failed")


def measure(path: Path, lines: int) -> dict[str, Any]:
    size = write_corpus(path, lines)
    with open(os.devnull, "w") as devnull, redirect_stdout(devnull):
        start, cpu_start = time.perf_counter(), time.process_time()
        extra = harness.peak_extra_bytes(lambda: run_command(path), harness.CPU)
        times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    return {"lines": lines, "unpacked_bytes": size, **times, "peak_extra_bytes": extra}


def main() -> None:
    parser = harness.make_parser(__doc__, "runs/benchmarks/corpus.json")
    parser.add_argument("--lines", type=int, nargs="+", default=[400_000, 4_000_000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "generated.de-en.tsv.gz"
        measure(path, BLOCK_DOCUMENTS * DOCUMENT_LINES)  # a warm-up, so that the command's imports do not count
        runs = [measure(path, lines) for lines in arguments.lines]
    print(*runs, sep="\n")
    harness.write_result(arguments.out, harness.describe_machine(harness.CPU) | {"runs": runs})


if __name__ == "__main__":
    main()
