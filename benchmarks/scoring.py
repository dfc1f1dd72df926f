"""COMET and d-COMET on 18 candidates a sentence: our scoring beside unbabel-comet's `predict`, or its memory."""

import argparse
import importlib.util
import json
import random
import statistics
import tempfile
import time
from functools import partial
from itertools import combinations, count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import harness
from benchmarks.comet_checkpoint import save_checkpoint, write_encoder
from cplcore.corpus.corpus import Sentence, place_in_documents
from cplcore.corpus.formats.segment import Segment
from cplcore.metrics.base import Statistics
from cplcore.metrics.comet import CometMetric
from cplcore.metrics.ranking import score_sentences
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings

CANDIDATES = 18
CONTEXT = 2  # sentences, as in the paper
# Hidden size, layers and heads, for random weights and a tokenizer of the corpus's words: these need no download.
SHAPES = {"random-large": (1024, 24, 16), "random-small": (64, 1, 2)}
NOT_MEASURED: dict[str, Any] = {"not_measured": "unbabel-comet is not installed"}


def _reworded(text: str, chance: random.Random) -> str:
    words = text.split()
    return " ".join(chance.sample(words, len(words)))


def workload(data: Path, size: int, each: int = CANDIDATES) -> tuple[list[Sentence], list[list[str]]]:
    """Sentences with full context, and candidates of the reference's length that all differ: our worst case.

    A corpus that is too short is gone through again with its words in another order.
    """
    chance, rows = random.Random(0), [json.loads(line) for line in data.read_bytes().splitlines()]

    def round_of(number: int) -> list[Sentence]:
        change = partial(_reworded, chance=chance) if number else str
        sentences = place_in_documents(
            Segment(f"{number} {r['doc']}", change(r["src"]), change(r["ref"])) for r in rows
        )
        return [s for s in sentences if s.index >= CONTEXT and len(set((s.ref or "").split())) >= 5]

    def candidates(reference: str) -> list[str]:
        texts = {reference: None}
        while len(texts) <= each:
            texts[_reworded(reference, chance)] = None
        return list(texts)[1:]

    if not round_of(0):
        raise SystemExit(f"{data}: no sentence of five words has {CONTEXT} others before it")
    sentences = list(islice((sentence for number in count() for sentence in round_of(number)), size))
    return sentences, [candidates(sentence.ref or "") for sentence in sentences]


def build_checkpoint(folder: Path, encoder: str, texts: list[str]) -> Path:
    """wmt22-comet-da's class and estimator, untrained, on `encoder`. A random one knows the words of `texts`."""
    from comet.models import RegressionMetric

    torch.manual_seed(0)
    if shape := SHAPES.get(encoder):
        encoder = str(write_encoder(folder / "encoder", texts, *shape))
    settings = {"layer_transformation": "sparsemax", "layer_norm": False, "load_pretrained_weights": not shape}
    return save_checkpoint(RegressionMetric(pretrained_model=encoder, **settings), folder)


def _samples(sentences: list[Sentence], candidates: list[list[str]], context: int) -> list[dict[str, str]]:
    def joined(sentence: Sentence, side: str, text: str | None) -> str:
        earlier = sentence.document[sentence.index - context : sentence.index]
        return " </s> ".join([*(getattr(row, side) for row in earlier), text or ""])

    return [
        {"src": joined(s, "src", s.src), "mt": joined(s, "ref", text), "ref": joined(s, "ref", s.ref)}
        for s, texts in zip(sentences, candidates, strict=True)
        for text in texts
    ]


def compare(
    metric: CometMetric, sentences: list[Sentence], candidates: list[list[str]], repeats: int
) -> dict[str, Any]:
    """Each side has its own loaded copy of the checkpoint, in float32."""
    name, device = metric.name, metric.device
    models = {"cpl": metric.model.model, "predict": metric.model.checkpoint.load()}
    if name == "d-comet":
        models["predict"].enable_context()
    scores: dict[str, list[float]] = {}

    def ours(texts: list[list[str]]) -> None:
        results = score_sentences(
            metric, sentences[: len(texts)], texts, Journal(None, Ranks(device.type), shown=False)
        )
        scores["cpl"] = [score for result in results for score in result["scores"][name]]

    def theirs(texts: list[list[str]]) -> None:
        samples = _samples(sentences[: len(texts)], texts, CONTEXT if name == "d-comet" else 0)
        scores["predict"] = (
            models["predict"].predict(samples, gpus=int(device.type == "cuda"), progress_bar=False).scores
        )

    for warm_up in (ours, theirs):
        warm_up([candidates[0][:1]])
    masks: dict[str, list[torch.Tensor]] = {system: [] for system in models}
    for system, model in models.items():
        model.encoder.register_forward_pre_hook(lambda _, inputs, own=masks[system]: own.append(inputs[1].clone()))
    cpu_seconds = dict.fromkeys(models, 0.0)  # unlike wall time, they hold on a machine that does other work

    def run(system: str) -> None:
        start = time.process_time()
        (ours if system == "cpl" else theirs)(candidates)
        cpu_seconds[system] += (time.process_time() - start) / repeats

    runs = {system: partial(run, system) for system in models}
    seconds = harness.time_side_by_side(runs, device, repeats)
    if not all(masks.values()):
        raise RuntimeError("a model was loaded anew after the warm-up, so its times would include the loading")
    return {
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "speedup": statistics.median(seconds["predict"]) / statistics.median(seconds["cpl"]),
        "tokens": {system: sum(int(mask.sum()) for mask in own) // repeats for system, own in masks.items()},
        "tokens_with_padding": {system: sum(mask.numel() for mask in own) // repeats for system, own in masks.items()},
        "largest_difference": float(np.abs(np.subtract(scores["cpl"], scores["predict"])).max()),
        "score_deviation": float(np.std(scores["predict"])),
    }


def memory(metric: CometMetric, data: Path, size: int) -> dict[str, Any]:
    """How far memory rises while scoring, with the model and the texts already loaded."""
    sentences, candidates = workload(data, size)
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(Path(folder), Ranks(metric.device.type))
        metric.score_candidates(sentences[:1] * CANDIDATES, candidates[0])
        run = partial(score_sentences, metric, sentences, candidates, journal)
        peak = harness.peak_extra_bytes(run, metric.device)
    text_bytes = sum(len(text.encode()) for texts in candidates for text in texts)
    return {"sentences": size, "peak_extra_bytes": peak, "text_bytes": text_bytes}


def narrow_types(options: MetricSettings, data: Path, size: int, device: torch.device) -> dict[str, Any]:
    """How far 16 bits move `comet-mean`, on the real candidates of sentences from all over a candidates file."""
    rows = [json.loads(line) for line in data.read_bytes().splitlines()]
    if not all("candidates" in row for row in rows):
        raise SystemExit(f"{data}: --dtypes needs a candidates file as --data")
    sentences = place_in_documents(Segment(row["doc"], row["src"], row["ref"]) for row in rows)
    chosen = range(0, len(rows), max(1, len(rows) // size))[:size]
    texts = [list(dict.fromkeys(own["text"] for own in rows[number]["candidates"])) for number in chosen]

    def scored(dtype: str) -> tuple[Statistics, Statistics]:
        """All scores, and the margin between each two candidates of a sentence."""
        metric = CometMetric("comet-mean", options.model_copy(update={"comet_dtype": dtype}), Ranks(device.type))
        results = score_sentences(metric, [sentences[n] for n in chosen], texts, Journal(None, Ranks(device.type)))
        scores = [result["scores"][metric.name] for result in results]
        return np.concatenate(scores), np.array([a - b for own in scores for a, b in combinations(own, 2)])

    exact, margins = scored("float32")
    figures: dict[str, Any] = {"scores": len(exact), "score_deviation": float(exact.std()), "pairs": len(margins)}
    for dtype in ("float16", "bfloat16"):
        scores, own_margins = scored(dtype)
        figures[dtype] = {
            "mean_difference": float(np.abs(scores - exact).mean()),
            "largest_difference": float(np.abs(scores - exact).max()),
            "pairs_reversed": int((margins * own_margins < 0).sum()),
        }
    return figures


def measure(arguments: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    texts = [json.loads(line)[side] for line in arguments.data.read_bytes().splitlines() for side in ("src", "ref")]
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = arguments.checkpoint or build_checkpoint(Path(folder), arguments.encoder, texts)
        options = MetricSettings.model_validate({"metric_models": f"comet={checkpoint}"})
        if arguments.memory:
            metric = CometMetric("comet-mean", options, Ranks(device.type))
            return {"memory": [memory(metric, arguments.data, arguments.sentences * times) for times in (1, 10)]}
        if arguments.dtypes:
            return narrow_types(options, arguments.data, arguments.sentences, device)
        work = workload(arguments.data, arguments.sentences)
        return {
            name: compare(CometMetric(name, options, Ranks(device.type)), *work, arguments.repeats)
            for name in ("comet", "d-comet")
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    demo = Path(__file__).parent.parent / "cplcore/recipes/shipped/demo.sft.jsonl"
    parser.add_argument("--data", type=Path, default=demo, help="JSONL with doc, src and ref (the demo's)")
    parser.add_argument("--checkpoint", help="a real COMET model, in place of one built on --encoder")
    parser.add_argument("--encoder", default="FacebookAI/xlm-roberta-base", help=f"a hub name, or {', '.join(SHAPES)}")
    parser.add_argument("--sentences", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--memory", action="store_true", help="measure memory at 1 and 10 times --sentences, not time")
    parser.add_argument("--dtypes", action="store_true", help="measure how far 16 bits move the scores, not time")
    parser.add_argument(
        "--out", type=Path, default="runs/benchmarks/scoring.json", help="the result file (%(default)s)"
    )
    arguments, device = parser.parse_args(), harness.default_device()
    installed = importlib.util.find_spec("comet")
    result = measure(arguments, device) if installed else NOT_MEASURED
    print(json.dumps(result, indent=1))
    settings = vars(arguments) | {"data": "/".join(arguments.data.parts[-2:]), "candidates": CANDIDATES}
    del settings["out"]
    machine = harness.describe_machine(device, ["unbabel-comet", "transformers"])
    harness.write_json(arguments.out, machine | {"settings": settings} | result)


if __name__ == "__main__":
    main()
