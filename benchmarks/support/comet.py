"""Untrained COMET checkpoints, built offline from unbabel-comet's classes, and candidates for them to score."""

import argparse
import json
import random
from collections.abc import Iterable, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from benchmarks.support import harness
from cplcore.corpus.corpus import Segment, Sentence, place_in_documents
from cplcore.metrics.base import Metric
from cplcore.metrics.ranking import score_sentences
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings

# Hidden size, layers and heads of encoders with random weights, which need no download.
ENCODER_SHAPES = {"random-large": (1024, 24, 16), "random-small": (64, 1, 2)}
NOT_MEASURED: dict[str, Any] = {"not_measured": "unbabel-comet is not installed"}
CONTEXT_SENTENCES = 2  # as in the paper
_DEMO = Path(__file__).parents[2] / "cplcore/recipes/shipped/demo.sft.jsonl"

Work = tuple[list[Sentence], list[list[str]]]  # sentences, and the candidates of each


def unigram_tokenizer(texts: Iterable[str], special: Sequence[str] = ("<s>", "<pad>", "</s>", "<unk>")) -> Tokenizer:
    """Return a tokenizer of the words of `texts` and Latin letters. As in XLM-R's, a space can be a token."""
    words = sorted({word for text in texts for word in text.split()})
    pieces = [(token, 0.0) for token in special] + [(f"▁{word}", -5.0) for word in words]
    pieces += [(letter, -8.0) for letter in ["▁", *map(chr, range(33, 256))]]
    tokenizer = Tokenizer(models.Unigram(pieces, special.index("<unk>")))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Replace(Regex(r"\s+"), " "), pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def write_encoder(folder: Path, texts: Iterable[str], hidden: int, layers: int, heads: int) -> Path:
    """Write an XLM-R's tokenizer and config, which is all that a COMET checkpoint takes from its encoder's folder."""
    from transformers import XLMRobertaConfig, XLMRobertaTokenizerFast

    tokenizer = unigram_tokenizer(texts)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    XLMRobertaTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    XLMRobertaConfig(
        tokenizer.get_vocab_size(), hidden, layers, heads, 4 * hidden, max_position_embeddings=514
    ).save_pretrained(folder)
    return folder


def save_checkpoint(model: Any, folder: Path) -> Path:
    import pytorch_lightning
    from pytorch_lightning.core.saving import save_hparams_to_yaml

    settings = dict(model.hparams)
    (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    save_hparams_to_yaml(folder / "hparams.yaml", settings)
    checkpoint = {
        "state_dict": model.state_dict(),
        "hyper_parameters": settings,
        "pytorch-lightning_version": pytorch_lightning.__version__,
    }
    torch.save(checkpoint, folder / "checkpoints/model.ckpt")
    return folder


def build_checkpoint(folder: Path, encoder: str, texts: list[str]) -> Path:
    """Write an untrained model of wmt22-comet-da's class on `encoder`. A random encoder knows the words of `texts`."""
    from comet.models import RegressionMetric

    torch.manual_seed(0)
    if shape := ENCODER_SHAPES.get(encoder):
        encoder = str(write_encoder(folder / "encoder", texts, *shape))
    settings = {"layer_transformation": "sparsemax", "layer_norm": False, "load_pretrained_weights": not shape}
    return save_checkpoint(RegressionMetric(pretrained_model=encoder, **settings), folder)


def metric_settings(checkpoint: str | Path) -> MetricSettings:
    return MetricSettings.model_validate({"metric_models": f"comet={checkpoint}"})


def workload(data: Path, size: int, candidates_each: int) -> Work:
    """Return sentences with full context. Their candidates are shuffles of the reference, so that all differ.

    A corpus that is too short is read again, with its words in another order.
    """
    rng, rows = random.Random(0), harness.read_jsonl(data)

    def shuffled(text: str) -> str:
        words = text.split()
        return " ".join(rng.sample(words, len(words)))

    def read_again(number: int) -> list[Sentence]:
        change = shuffled if number else str
        segments = (Segment(f"{number} {row['doc']}", change(row["src"]), change(row["ref"])) for row in rows)
        sentences = place_in_documents(segments)
        return [s for s in sentences if s.index >= CONTEXT_SENTENCES and len(set((s.ref or "").split())) >= 5]

    def candidates(reference: str) -> list[str]:
        texts = {reference: None}
        while len(texts) <= candidates_each:
            texts[shuffled(reference)] = None
        return list(texts)[1:]

    if not read_again(0):
        raise SystemExit(f"{data}: no sentence of five words has {CONTEXT_SENTENCES} others before it")
    sentences = list(islice((sentence for number in count() for sentence in read_again(number)), size))
    return sentences, [candidates(sentence.ref or "") for sentence in sentences]


def score(metric: Metric, work: Work, ranks: Ranks) -> list[list[float]]:
    """Return the scores of each sentence's candidates, computed as `cpl sample` computes them."""
    results = score_sentences(metric, *work, Journal(None, ranks, shown=False))
    return [result["scores"][metric.name] for result in results]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, default=_DEMO, help="JSONL with doc, src and ref (the demo's)")
    add("--checkpoint", help="a real COMET model, in place of one built on --encoder")
    add("--encoder", default="FacebookAI/xlm-roberta-base", help=f"a hub name, or {', '.join(ENCODER_SHAPES)}")


def report(arguments: argparse.Namespace, candidates: int, machine: dict[str, Any], result: dict[str, Any]) -> None:
    """Print the result, and write it to `--out` with the other arguments."""
    print(json.dumps(result, indent=1))
    settings = vars(arguments) | {"data": "/".join(arguments.data.parts[-2:]), "candidates": candidates}
    del settings["out"]
    harness.write_result(arguments.out, machine | {"settings": settings} | result)
