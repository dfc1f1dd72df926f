"""How fast is `cpl eval --hyp`? Time it beside sacrebleu's paired bootstrap, as whole commands on the same files.

    python -m benchmarks.evaluation --ref A.de B.de

The reference files are joined and repeated up to --segments. Each system is that text with words dropped and swapped
at a different rate. Every line is numbered, so that neither side's caches meet a line twice.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from benchmarks.support import harness
from cplcore.runtime.files import write_lines
from cplcore.runtime.text import read_lines

DOCUMENT_SEGMENTS = 20
RESAMPLES = 1000


def _damaged(text: str, rate: float, rng: random.Random) -> str:
    words = text.split()
    return " ".join(w if rng.random() > rate else rng.choice(words) for w in words if rng.random() > rate / 4)


def _write_files(folder: Path, references: list[Path], segments: int, systems: int) -> list[str]:
    """Write `ref`, `docs` and each system's output. Return the systems' names."""
    lines = islice(cycle(line for path in references for line in read_lines(path) if line.strip()), segments)
    texts, rng = [f"{number} {line}" for number, line in enumerate(lines)], random.Random(0)
    write_lines(folder / "ref", texts)
    write_lines(folder / "docs", (str(number // DOCUMENT_SEGMENTS) for number in range(segments)))
    for system in range(systems):
        write_lines(folder / f"system{system}", (_damaged(text, 0.25 + system / 200, rng) for text in texts))
    return [f"system{system}" for system in range(systems)]


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def time_commands(folder: Path, systems: list[str], repeats: int) -> dict[str, dict[str, list[float]]]:
    """Return each command's wall and processor seconds. Exit if their scores differ."""
    commands = {
        "cpl": f"cplcore eval --ref ref --docs docs --tgt-lang de --resamples {RESAMPLES} --out out --hyp",
        "sacrebleu": f"sacrebleu ref -l en-de -m bleu chrf --paired-bs --paired-bs-n {RESAMPLES} -f text -w 2 -i",
    }
    printed = {}
    processor: dict[str, list[float]] = {name: [] for name in commands}  # unlike wall time, fair on a busy machine

    def run(name: str) -> None:
        words = [sys.executable, "-m", *commands[name].split(), *systems]
        before = _children_seconds()
        printed[name] = subprocess.run(words, cwd=folder, check=True, capture_output=True, text=True).stdout
        processor[name].append(_children_seconds() - before)

    wall = harness.time_side_by_side({name: partial(run, name) for name in commands}, harness.CPU, repeats)
    for system, metrics in json.loads((folder / "out/scores.json").read_text())["systems"].items():
        peer_line = next(line for line in printed["sacrebleu"].splitlines() if f"{system} " in line)
        if not all(f"{metric['score']:.2f} (" in peer_line for metric in metrics.values()):
            raise SystemExit(f"the scores of {system} differ from sacrebleu's: {peer_line}")
    return {"wall": wall, "processor": processor}


def main() -> None:
    parser = harness.make_parser(__doc__, "runs/benchmarks/evaluation.json")
    parser.add_argument("--ref", type=Path, nargs="+", required=True, help="German text, one segment a line")
    parser.add_argument("--segments", type=int, default=6000)
    parser.add_argument("--systems", type=int, default=11)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        systems = _write_files(Path(folder), arguments.ref, arguments.segments, arguments.systems)
        clocks = time_commands(Path(folder), systems, arguments.repeats)
    workload = {"systems": arguments.systems, "segments": arguments.segments, "resamples": RESAMPLES}
    result = harness.describe_machine(harness.CPU, ["sacrebleu"]) | {"workload": workload}
    for clock, seconds in clocks.items():
        ours, peer = median(seconds["cpl"]), median(seconds["sacrebleu"])
        result[clock] = {"seconds": seconds, "ratio": ours / peer}
        print(f"{clock} time: cpl {ours:.1f} s, sacrebleu {peer:.1f} s, ratio {ours / peer:.2f}")
    harness.write_result(arguments.out, result)


if __name__ == "__main__":
    main()
