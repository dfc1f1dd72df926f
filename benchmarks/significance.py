"""How often the paired test calls two equally good systems different, in simulation."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.harness import write_json
from cplcore.evaluation.significance import LEVEL, Bootstrap, difference, p_value, ratio

TRIALS = 2000


def rejections(documents: int, by_document: bool, trials: int, gain: float = 0.0, resamples: int = 1000) -> float:
    """Documents have 3 to 30 sentences. A system's score varies by 1 point among documents, and by 3 within one."""
    chance = np.random.default_rng(documents)
    docs = np.repeat(np.arange(documents), chance.integers(3, 31, documents))
    bootstrap, count = Bootstrap(docs.tolist() if by_document else range(len(docs)), resamples), 0
    for _ in range(trials):
        difficulty, estimates = chance.normal(80, 10, len(docs)), []
        for shift in (gain, 0):
            scores = difficulty + shift + chance.normal(0, 1, documents)[docs] + chance.normal(0, 3, len(docs))
            estimates.append(bootstrap.estimate(np.column_stack([scores, np.ones(len(docs))]), ratio))
        gap = difference(*estimates)
        assert gap
        count += p_value(gap) < LEVEL
    return count / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="runs/benchmarks/significance.json")
    out = parser.parse_args().out
    rates = {
        unit: {str(size): rejections(size, unit == "documents", TRIALS) for size in (3, 6, 12, 30, 120)}
        for unit in ("documents", "segments")
    }
    write_json(out, {"level": LEVEL, "trials": TRIALS, "resampling": rates})
    print(*(f"resampling {unit}: {own}" for unit, own in rates.items()), sep="\n")


if __name__ == "__main__":
    main()
