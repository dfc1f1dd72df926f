"""What does consensus (MBR) scoring cost? Time it on 16 candidates a sentence, with COMET, chrF and BLEU.

python -m benchmarks.consensus
"""

import tempfile
from functools import partial
from importlib.util import find_spec
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from benchmarks.support import comet, harness
from benchmarks.support.comet import Work, score
from cplcore.metrics.comet import CometMetric
from cplcore.metrics.ranking import Consensus
from cplcore.metrics.surface import SurfaceMetric
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings

CANDIDATES = 16


def with_comet(checkpoint: str | Path, work: Work, ranks: Ranks, repeats: int) -> dict[str, Any]:
    """Time MBR beside scoring each candidate once, against the reference."""
    metric = CometMetric("comet", comet.metric_settings(checkpoint), ranks)
    runs = {"once": partial(score, metric, work, ranks), "mbr": partial(score, Consensus(metric), work, ranks)}
    rows: list[int] = []
    metric.model.model.encoder.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    encoded = {}
    for name, run in runs.items():  # also the warm-up
        rows.clear()
        run()
        encoded[name] = sum(rows)
    seconds = harness.time_side_by_side(runs, ranks.device, repeats)
    return {"seconds": seconds, "texts_encoded": encoded, "mbr_over_once": harness.speedup(seconds, "once", over="mbr")}


def with_ngrams(name: str, work: Work, ranks: Ranks, repeats: int) -> dict[str, Any]:
    """Time MBR beside sacrebleu's `sentence_score` on every pair."""
    metric = SurfaceMetric(name, MetricSettings.model_validate({"bleu_tokenizer": "13a"}), ranks)
    peer = BLEU(effective_order=True) if name == "bleu" else CHRF()

    def pair_by_pair() -> Any:
        scores = [peer.sentence_score(a, [b]).score / 100 for texts in work[1] for a, b in permutations(texts, 2)]
        return np.reshape(scores, (-1, CANDIDATES, CANDIDATES - 1)).mean(2)

    runs: dict[str, Any] = {"mbr": partial(score, Consensus(metric), work, ranks), "sacrebleu": pair_by_pair}
    difference = float(np.abs(pair_by_pair() - runs["mbr"]()).max())
    seconds = harness.time_side_by_side(runs, harness.CPU, repeats)
    speedup = harness.speedup(seconds, "mbr", over="sacrebleu")
    return {"seconds": seconds, "speedup": speedup, "largest_difference": difference}


def main() -> None:
    parser = harness.make_parser(__doc__, "runs/benchmarks/consensus.json")
    comet.add_arguments(parser)
    parser.add_argument("--sentences", type=int, default=4, help="for COMET; chrF and BLEU take 8 times as many")
    parser.add_argument("--repeats", type=int, default=3)
    arguments, ranks = parser.parse_args(), Ranks(harness.default_device().type)
    many = comet.workload(arguments.data, 8 * arguments.sentences, CANDIDATES)
    result = {name: with_ngrams(name, many, ranks, arguments.repeats) for name in ("chrf", "bleu")}
    result["comet"] = comet.NOT_MEASURED
    if find_spec("comet"):
        work = comet.workload(arguments.data, arguments.sentences, CANDIDATES)
        texts = [text for sentence in work[0] for text in (sentence.src, sentence.ref or "")]
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = arguments.checkpoint or comet.build_checkpoint(Path(folder), arguments.encoder, texts)
            result["comet"] = with_comet(checkpoint, work, ranks, arguments.repeats)
    machine = harness.describe_machine(ranks.device, ["unbabel-comet", "transformers", "sacrebleu"])
    comet.report(arguments, CANDIDATES, machine, result)


if __name__ == "__main__":
    main()
