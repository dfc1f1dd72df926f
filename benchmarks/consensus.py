"""MBR over 16 candidates a sentence, beside scoring them once against the reference: with COMET, chrF and BLEU."""

import argparse
import importlib.util
import json
import statistics
import tempfile
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sacrebleu.metrics import BLEU, CHRF

from benchmarks import harness
from benchmarks.scoring import NOT_MEASURED, SHAPES, build_checkpoint, workload
from cplcore.corpus.corpus import Sentence
from cplcore.metrics.base import Metric
from cplcore.metrics.comet import CometMetric
from cplcore.metrics.consensus import Consensus
from cplcore.metrics.ranking import score_sentences
from cplcore.metrics.surface import SurfaceMetric
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings

CANDIDATES = 16
Work = tuple[list[Sentence], list[list[str]]]


def _scores(metric: Metric, work: Work, ranks: Ranks) -> list[list[float]]:
    return [own["scores"][metric.name] for own in score_sentences(metric, *work, Journal(None, ranks, shown=False))]


def _ratio(seconds: dict[str, list[float]], over: str, under: str) -> float:
    return statistics.median(seconds[over]) / statistics.median(seconds[under])


def with_comet(checkpoint: object, work: Work, ranks: Ranks, repeats: int) -> dict[str, Any]:
    metric = CometMetric("comet", MetricSettings.model_validate({"metric_models": f"comet={checkpoint}"}), ranks)
    runs = {"once": partial(_scores, metric, work, ranks), "mbr": partial(_scores, Consensus(metric), work, ranks)}
    rows: list[int] = []
    metric.model.model.encoder.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    encoded = {}
    for name, run in runs.items():  # also the warm-up
        rows.clear()
        run()
        encoded[name] = sum(rows)
    seconds = harness.time_side_by_side(runs, ranks.device, repeats)
    return {"seconds": seconds, "texts_encoded": encoded, "mbr_over_once": _ratio(seconds, "mbr", "once")}


def with_ngrams(name: str, work: Work, ranks: Ranks, repeats: int) -> dict[str, Any]:
    """Beside sacrebleu's `sentence_score` on every pair."""
    metric = SurfaceMetric(name, MetricSettings.model_validate({"bleu_tokenizer": "13a"}), ranks)
    peer = BLEU(effective_order=True) if name == "bleu" else CHRF()

    def pair_by_pair() -> Any:
        scores = [peer.sentence_score(a, [b]).score / 100 for texts in work[1] for a, b in permutations(texts, 2)]
        return np.reshape(scores, (-1, CANDIDATES, CANDIDATES - 1)).mean(2)

    runs: dict[str, Any] = {"mbr": partial(_scores, Consensus(metric), work, ranks), "sacrebleu": pair_by_pair}
    difference = float(np.abs(pair_by_pair() - runs["mbr"]()).max())
    seconds = harness.time_side_by_side(runs, torch.device("cpu"), repeats)
    return {"seconds": seconds, "speedup": _ratio(seconds, "sacrebleu", "mbr"), "largest_difference": difference}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    demo = Path(__file__).parent.parent / "cplcore/recipes/shipped/demo.sft.jsonl"
    parser.add_argument("--data", type=Path, default=demo, help="JSONL with doc, src and ref (the demo's)")
    parser.add_argument("--checkpoint", help="a real COMET model, in place of one built on --encoder")
    parser.add_argument("--encoder", default="FacebookAI/xlm-roberta-base", help=f"a hub name, or {', '.join(SHAPES)}")
    parser.add_argument("--sentences", type=int, default=4, help="for COMET; chrF and BLEU take 8 times as many")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default="runs/benchmarks/consensus.json", help="%(default)s")
    arguments, ranks = parser.parse_args(), Ranks(harness.default_device().type)
    many = workload(arguments.data, 8 * arguments.sentences, CANDIDATES)
    result = {name: with_ngrams(name, many, ranks, arguments.repeats) for name in ("chrf", "bleu")}
    result["comet"] = NOT_MEASURED
    if importlib.util.find_spec("comet"):
        work = workload(arguments.data, arguments.sentences, CANDIDATES)
        texts = [text for sentence in work[0] for text in (sentence.src, sentence.ref or "")]
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = arguments.checkpoint or build_checkpoint(Path(folder), arguments.encoder, texts)
            result["comet"] = with_comet(checkpoint, work, ranks, arguments.repeats)
    print(json.dumps(result, indent=1))
    settings = vars(arguments) | {"data": "/".join(arguments.data.parts[-2:]), "candidates": CANDIDATES}
    del settings["out"]
    machine = harness.describe_machine(ranks.device, ["unbabel-comet", "transformers", "sacrebleu"])
    harness.write_json(arguments.out, machine | {"settings": settings} | result)


if __name__ == "__main__":
    main()
