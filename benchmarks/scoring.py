"""How fast is COMET? Time it and d-COMET on 18 candidates a sentence, beside unbabel-comet's `predict`.

python -m benchmarks.scoring
python -m benchmarks.scoring --memory                      # does memory grow with the data?
python -m benchmarks.scoring --dtypes --data CANDIDATES    # how far do 16 bits move the scores?
"""

import argparse
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from itertools import chain, combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.support import comet, harness
from cplcore.corpus.corpus import Segment, Sentence, place_in_documents
from cplcore.metrics.base import Statistics
from cplcore.metrics.comet import CometMetric
from cplcore.metrics.ranking import score_sentences
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings

CANDIDATES = 18


def _predict_inputs(work: comet.Work, context: int) -> list[dict[str, str]]:
    def joined(sentence: Sentence, side: str, text: str | None) -> str:
        earlier = sentence.document[sentence.index - context : sentence.index]
        return " </s> ".join([*(getattr(row, side) for row in earlier), text or ""])

    return [
        {"src": joined(s, "src", s.src), "mt": joined(s, "ref", text), "ref": joined(s, "ref", s.ref)}
        for s, texts in zip(*work, strict=True)
        for text in texts
    ]


def compare_with_predict(metric: CometMetric, work: comet.Work, ranks: Ranks, repeats: int) -> dict[str, Any]:
    """Time our scoring and `predict`, each on a separate copy of the checkpoint."""
    models = {"cpl": metric.model.model, "predict": metric.model.checkpoint.load()}
    context = comet.CONTEXT_SENTENCES if metric.name == "d-comet" else 0
    if context:
        models["predict"].enable_context()

    def score(system: str, work: comet.Work) -> list[float]:
        if system == "cpl":
            return list(chain.from_iterable(comet.score(metric, work, ranks)))
        gpus = int(ranks.device.type == "cuda")
        return models["predict"].predict(_predict_inputs(work, context), gpus=gpus, progress_bar=False).scores

    sentences, candidates = work
    masks: dict[str, list[torch.Tensor]] = {system: [] for system in models}  # of all that each encoder reads
    for system, model in models.items():
        score(system, (sentences[:1], [candidates[0][:1]]))  # the warm-up
        model.encoder.register_forward_pre_hook(lambda _, inputs, seen=masks[system]: seen.append(inputs[1].clone()))
    scores = {}
    cpu_seconds = dict.fromkeys(models, 0.0)  # unlike wall time, they hold on a machine that does other work

    def run(system: str) -> None:
        start = time.process_time()
        scores[system] = score(system, work)
        cpu_seconds[system] += (time.process_time() - start) / repeats

    seconds = harness.time_side_by_side({system: partial(run, system) for system in models}, ranks.device, repeats)
    if not all(masks.values()):
        raise RuntimeError("a model was loaded anew after the warm-up, so its times would include the loading")
    return {
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "speedup": harness.speedup(seconds, "cpl", over="predict"),
        "tokens": {system: sum(int(mask.sum()) for mask in masks[system]) // repeats for system in models},
        "tokens_with_padding": {system: sum(mask.numel() for mask in masks[system]) // repeats for system in models},
        "largest_difference": float(np.abs(np.subtract(scores["cpl"], scores["predict"])).max()),
        "score_deviation": float(np.std(scores["predict"])),
    }


def measure_memory(metric: CometMetric, data: Path, size: int, ranks: Ranks) -> dict[str, Any]:
    """Return how far memory rises while scoring, with the model and the texts already loaded."""
    sentences, candidates = comet.workload(data, size, CANDIDATES)
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(Path(folder), ranks)
        metric.score_candidates(sentences[:1] * CANDIDATES, candidates[0])  # the warm-up
        peak = harness.peak_extra_bytes(partial(score_sentences, metric, sentences, candidates, journal), ranks.device)
    text_bytes = sum(len(text.encode()) for texts in candidates for text in texts)
    return {"sentences": size, "peak_extra_bytes": peak, "text_bytes": text_bytes}


def compare_dtypes(settings: MetricSettings, data: Path, size: int, ranks: Ranks) -> dict[str, Any]:
    """Return how far 16 bits move `comet-mean`, on the real candidates of sentences from all over a candidates file."""
    rows = harness.read_jsonl(data)
    if not all("candidates" in row for row in rows):
        raise SystemExit(f"{data}: --dtypes needs a candidates file as --data")
    sentences = place_in_documents(Segment(row["doc"], row["src"], row["ref"]) for row in rows)
    chosen = range(0, len(rows), max(1, len(rows) // size))[:size]
    texts = [list(dict.fromkeys(candidate["text"] for candidate in rows[number]["candidates"])) for number in chosen]

    def scores_and_margins(dtype: str) -> tuple[Statistics, Statistics]:
        metric = CometMetric("comet-mean", settings.model_copy(update={"comet_dtype": dtype}), ranks)
        by_sentence = comet.score(metric, ([sentences[number] for number in chosen], texts), ranks)
        margins = [a - b for scores in by_sentence for a, b in combinations(scores, 2)]
        return np.concatenate(by_sentence), np.array(margins)

    exact, exact_margins = scores_and_margins("float32")
    result: dict[str, Any] = {"scores": len(exact), "score_deviation": float(exact.std()), "pairs": len(exact_margins)}
    for dtype in ("float16", "bfloat16"):
        scores, margins = scores_and_margins(dtype)
        result[dtype] = {
            "mean_difference": float(np.abs(scores - exact).mean()),
            "largest_difference": float(np.abs(scores - exact).max()),
            "pairs_reversed": int((exact_margins * margins < 0).sum()),
        }
    return result


def measure(arguments: argparse.Namespace, ranks: Ranks) -> dict[str, Any]:
    data, size = arguments.data, arguments.sentences
    texts = [row[side] for row in harness.read_jsonl(data) for side in ("src", "ref")]
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = arguments.checkpoint or comet.build_checkpoint(Path(folder), arguments.encoder, texts)
        settings = comet.metric_settings(checkpoint)
        if arguments.memory:
            metric = CometMetric("comet-mean", settings, ranks)
            return {"memory": [measure_memory(metric, data, size * times, ranks) for times in (1, 10)]}
        if arguments.dtypes:
            return compare_dtypes(settings, data, size, ranks)
        work = comet.workload(data, size, CANDIDATES)
        return {
            name: compare_with_predict(CometMetric(name, settings, ranks), work, ranks, arguments.repeats)
            for name in ("comet", "d-comet")
        }


def main() -> None:
    parser = harness.make_parser(__doc__, "runs/benchmarks/scoring.json")
    comet.add_arguments(parser)
    add = parser.add_argument
    add("--sentences", type=int, default=8)
    add("--repeats", type=int, default=1)
    add("--memory", action="store_true", help="measure memory at 1 and 10 times --sentences, not time")
    add("--dtypes", action="store_true", help="measure how far 16 bits move the scores, not time")
    arguments, ranks = parser.parse_args(), Ranks(harness.default_device().type)
    result = measure(arguments, ranks) if find_spec("comet") else comet.NOT_MEASURED
    machine = harness.describe_machine(ranks.device, ["unbabel-comet", "transformers"])
    comet.report(arguments, CANDIDATES, machine, result)


if __name__ == "__main__":
    main()
