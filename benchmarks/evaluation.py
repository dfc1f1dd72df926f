"""`cpl eval --hyp` against sacrebleu's paired bootstrap: both as whole commands, on the same files.

The reference files are joined and repeated up to --segments. Each system is that text with words dropped and swapped
at its own rate. Every line is numbered, so that neither side's caches meet a line twice.
"""

import argparse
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

import torch

from benchmarks.harness import describe_machine, time_side_by_side, write_json
from cplcore.runtime.files import write_lines
from cplcore.runtime.text import read_lines

DOCUMENT_SEGMENTS = 20
RESAMPLES = 1000
TARGET_RATIO = 1.5


def _damaged(text: str, rate: float, chance: random.Random) -> str:
    words = text.split()
    return " ".join(w if chance.random() > rate else chance.choice(words) for w in words if chance.random() > rate / 4)


def _write_files(folder: Path, references: list[Path], segments: int, systems: int) -> list[str]:
    lines = islice(cycle(line for path in references for line in read_lines(path) if line.strip()), segments)
    texts, chance = [f"{number} {line}" for number, line in enumerate(lines)], random.Random(0)
    write_lines(folder / "ref", texts)
    write_lines(folder / "docs", (str(number // DOCUMENT_SEGMENTS) for number in range(segments)))
    for system in range(systems):
        write_lines(folder / f"system{system}", (_damaged(text, 0.25 + system / 200, chance) for text in texts))
    return [f"system{system}" for system in range(systems)]


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ref", type=Path, nargs="+", required=True, help="German text, one segment a line")
    parser.add_argument("--segments", type=int, default=6000)
    parser.add_argument("--systems", type=int, default=11)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default="runs/benchmarks/evaluation.json")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder, device = Path(name), torch.device("cpu")
        systems = _write_files(folder, options.ref, options.segments, options.systems)
        commands = {
            "cpl": f"cplcore eval --ref ref --docs docs --tgt-lang de --resamples {RESAMPLES} --out out --hyp",
            "sacrebleu": f"sacrebleu ref -l en-de -m bleu chrf --paired-bs --paired-bs-n {RESAMPLES} -f text -w 2 -i",
        }
        printed = {}
        processor: dict[str, list[float]] = {side: [] for side in commands}  # unlike wall time, fair on a busy machine

        def run(side: str) -> None:
            words = [sys.executable, "-m", *commands[side].split(), *systems]
            before = _children_seconds()
            printed[side] = subprocess.run(words, cwd=folder, check=True, capture_output=True, text=True).stdout
            processor[side].append(_children_seconds() - before)

        times = time_side_by_side({side: partial(run, side) for side in commands}, device, options.repeats)
        for system, own in json.loads((folder / "out/scores.json").read_text())["systems"].items():
            theirs = next(line for line in printed["sacrebleu"].splitlines() if f"{system} " in line)
            if not all(f"{figures['score']:.2f} (" in theirs for figures in own.values()):
                raise SystemExit(f"the scores of {system} differ from sacrebleu's: {theirs}")

    workload = {"systems": options.systems, "segments": options.segments, "resamples": RESAMPLES}
    result = describe_machine(device, ["sacrebleu"]) | {"workload": workload, "target_ratio": TARGET_RATIO}
    for clock, seconds in {"wall": times, "processor": processor}.items():
        ours, peer = median(seconds["cpl"]), median(seconds["sacrebleu"])
        result[clock] = {"seconds": seconds, "ratio": ours / peer}
        print(f"{clock} time: cpl {ours:.1f} s, sacrebleu {peer:.1f} s, ratio {ours / peer:.2f}")
    write_json(options.out, result)


if __name__ == "__main__":
    main()
