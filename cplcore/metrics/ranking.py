"""Score each sentence's candidates, against its reference or against each other, on all ranks and resumably."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from math import fsum
from typing import Any, NamedTuple

from cplcore.corpus.corpus import Document, Sentence, with_references
from cplcore.metrics.base import Metric, ScoresByName, journal_for, rows_key
from cplcore.metrics.loading import MetricChoice, load_metric
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import digest
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricModels, MetricSettings

_SENTENCES_AT_ONCE = {"cpu": 16, "cuda": 96}  # enough to fill batches, and few enough to lose to a kill
_PAIRS_AT_ONCE = 2**15  # bounds the memory of a consensus


def load_ranking_metric(
    choice: MetricChoice, settings: MetricModels, ranks: Ranks, sentences: Iterable[Sentence], consensus: bool
) -> Metric:
    settings = settings.for_ranking(ranks.device.type)
    metric = load_metric(choice, settings.part(MetricSettings), ranks, sentences, to_rank=True)
    return Consensus(metric) if consensus else metric


def try_metric(metric: Metric, sentence: Sentence) -> None:
    """Score one sentence, so that a broken metric fails now and not after hours of sampling."""
    metric.score_candidates([sentence], [sentence.ref or sentence.src])


def score_sentences(
    metric: Metric, sentences: Sequence[Sentence], texts: Sequence[Sequence[str]], journal: Journal
) -> list[dict[str, Any]]:
    """Return, for each sentence, the "scores" of its candidates `texts[i]` by metric, and their summed "tallies"."""
    documents, more = {id(sentence.document): sentence.document for sentence in sentences}, rows_key(metric, sentences)
    hashes = {
        key: digest([metric.name, metric.signature, [(row.doc, row.src, row.ref) for row in rows], *more(rows)])
        for key, rows in documents.items()
    }
    keys = [digest([hashes[id(s.document)], s.index, texts[i]]) for i, s in enumerate(sentences)]

    def work(indices: list[int]) -> Iterator[tuple[int, dict[str, Any]]]:
        size = _SENTENCES_AT_ONCE[journal.ranks.device.type]
        for start in range(0, len(indices), size):
            batch = indices[start : start + size]
            repeated = [sentences[i] for i in batch for _ in texts[i]]
            columns = metric.score_candidates(repeated, [text for i in batch for text in texts[i]])
            unread = {name: iter(column) for name, column in columns.items()}
            for i in batch:
                scores = {name: list(islice(column, len(texts[i]))) for name, column in unread.items()}
                tallies = {name: round(sum(scores.pop(name))) for name in metric.tallies if name in scores}
                yield i, {"scores": scores, "tallies": tallies}

    return journal_for(metric, journal).map(keys, work, f"score ({metric.name})", "sentence")


# ---- Consensus, the utility of MBR decoding ----


def consensus_name(name: str) -> str:
    return f"{name} consensus"


class _Comparison(NamedTuple):
    indices: list[int]  # of the outputs that have the text to be scored
    sentence: Sentence  # with another output's text as its reference
    weight: int  # how many other outputs have that text


class Consensus(Metric):
    """Scores a candidate by its mean score with each of its sentence's other candidates as the reference.

    It only ranks. A sentence's candidates must be adjacent, and the corpus's references are never read.
    """

    needs_reference = False

    def __init__(self, metric: Metric) -> None:
        if not metric.needs_reference:
            raise UserError(
                f"the metric {metric.name} reads no reference, so it cannot compare one output with another"
            )
        self._metric, self.name = metric, metric.name
        self.tallies, self.is_journaled, self.needs_columns = metric.tallies, metric.is_journaled, metric.needs_columns
        self._without_references: dict[Document, Document] = {}

    @property
    def signature(self) -> str:  # type: ignore[override]
        return f"{self._metric.signature}|consensus"

    def release(self) -> None:
        self._metric.release()

    def _comparisons(self, sentence: Sentence, texts: dict[int, str]) -> Iterator[_Comparison]:
        """Pair each two distinct texts once. An empty text is no reference, and a lone one is compared with itself."""
        if sentence.document not in self._without_references:
            self._without_references[sentence.document] = with_references([sentence], [None])[0].document
        document = self._without_references[sentence.document]
        indices = defaultdict(list)
        for index, text in texts.items():
            indices[text].append(index)
        references = Counter(text for text in texts.values() if text.strip())
        with_reference = {text: replace(sentence, ref=text, document=document) for text in indices}
        for text in indices:
            others = (references - Counter([text])) or {text: 1}
            for reference, count in others.items():
                yield _Comparison(indices[text], with_reference[reference], count)

    def _batches(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Iterator[list[_Comparison]]:
        """A batch never splits a sentence, so that the metric can prepare each text once."""
        batch: list[_Comparison] = []
        for _, indices in groupby(range(len(outputs)), lambda index: id(sentences[index])):
            if len(batch) >= _PAIRS_AT_ONCE:
                yield batch
                batch = []
            texts = {index: outputs[index] for index in indices}
            batch += self._comparisons(sentences[min(texts)], texts)
        yield batch

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ScoresByName:
        means = defaultdict[str, list[float]](lambda: [0.0] * len(outputs))
        for batch in self._batches(sentences, outputs):
            texts = [outputs[comparison.indices[0]] for comparison in batch]
            scores = self._metric.score_candidates([comparison.sentence for comparison in batch], texts)
            for indices, group in groupby(enumerate(batch), lambda numbered: numbered[1].indices):
                weights = {row: comparison.weight for row, comparison in group}
                for name, column in scores.items():
                    mean = fsum(column[row] * weight for row, weight in weights.items()) / sum(weights.values())
                    for index in indices:
                        # A flag such as "over-long" is the candidate's only if it is set against every reference.
                        means[name][index] = float(mean == 1) if name in self.tallies else mean
        return dict(means)
