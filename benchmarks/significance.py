"""How often does the paired bootstrap call two equally good systems different? Simulate it.

python -m benchmarks.significance
"""

import numpy as np

from benchmarks.support import harness
from cplcore.evaluation.significance import LEVEL, Bootstrap, difference, p_value, ratio

TRIALS = 2000


def rejections(documents: int, by_document: bool, trials: int, gain: float = 0.0, resamples: int = 1000) -> float:
    """Return the share of trials in which the test finds a difference, when one system is `gain` points better.

    Documents have 3 to 30 sentences. A system's score varies by 1 point among documents, and by 3 within one.
    """
    rng = np.random.default_rng(documents)
    docs = np.repeat(np.arange(documents), rng.integers(3, 31, documents))
    bootstrap, count = Bootstrap(docs.tolist() if by_document else range(len(docs)), resamples), 0
    for _ in range(trials):
        difficulty, estimates = rng.normal(80, 10, len(docs)), []
        for shift in (gain, 0):
            scores = difficulty + shift + rng.normal(0, 1, documents)[docs] + rng.normal(0, 3, len(docs))
            estimates.append(bootstrap.estimate(np.column_stack([scores, np.ones(len(docs))]), ratio))
        gap = difference(*estimates)
        assert gap
        count += p_value(gap) < LEVEL
    return count / trials


def main() -> None:
    out = harness.make_parser(__doc__, "runs/benchmarks/significance.json").parse_args().out
    rates = {
        unit: {str(size): rejections(size, unit == "documents", TRIALS) for size in (3, 6, 12, 30, 120)}
        for unit in ("documents", "segments")
    }
    harness.write_result(out, {"level": LEVEL, "trials": TRIALS, "resampling": rates})
    print(*(f"resampling {unit}: {by_size}" for unit, by_size in rates.items()), sep="\n")


if __name__ == "__main__":
    main()
