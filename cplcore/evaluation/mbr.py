"""Minimum Bayes risk decoding: of a sentence's samples, the one that agrees best with the others."""

from collections.abc import Sequence
from dataclasses import replace

from cplcore.corpus.corpus import Sentence
from cplcore.decoding.generator import Generator, Translation
from cplcore.decoding.sampler import Sampling
from cplcore.decoding.tasks import Wanted, sample_seed
from cplcore.evaluation.comparison import defect
from cplcore.method import Condition
from cplcore.metrics.ranking import ranking_metric, score_sentences, try_metric
from cplcore.model.model import Model
from cplcore.runtime.journal import Journal
from cplcore.settings import MbrSettings


def consensus_sample(source: str, samples: Sequence[Translation], scores: Sequence[float]) -> Translation:
    """Empty outputs, copies of the source and cut-off outputs can score highly, so they come last.

    But where most samples copy it, the source is taken for a name or a number, which stays as it is.
    """
    defects = [defect(sample.text, source, None) for sample in samples]
    allowed = (None, "copied") if 2 * defects.count("copied") > len(samples) else (None,)
    merits = [
        (fault != "empty", fault in allowed, not sample.cut_off, score)
        for fault, sample, score in zip(defects, samples, scores, strict=True)
    ]
    return samples[merits.index(max(merits))]


class _MbrGenerator(Generator):
    def __init__(self, model: Model, settings: MbrSettings, corpus: Sequence[Sentence]) -> None:
        super().__init__(model, settings, Sampling(settings.mbr_temperature, top_p=settings.mbr_top_p))
        self._count, self._seed = settings.mbr or 0, settings.mbr_seed
        self._metric = ranking_metric(settings.mbr_metric, settings, model.ranks, corpus, consensus=True)
        self._is_tried = False

    def _one_each(self, asked: Sequence[tuple[Sentence, Condition]], journal: Journal, label: str) -> list[Translation]:
        if not self._is_tried:
            try_metric(self._metric, asked[0][0])
            self._metric.release()
            self._is_tried = True
        wanted: list[Wanted] = [
            (sentence, condition, tuple(sample_seed(self._seed, sentence, condition, n) for n in range(self._count)))
            for sentence, condition in asked
        ]
        drawn = self._run(self.tasks(wanted), journal, label)
        # Copies, because a consensus takes the texts of one `Sentence` together, and each condition has its own.
        sentences = [replace(sentence) for sentence, _ in asked]
        results = score_sentences(self._metric, sentences, [[own.text for own in row] for row in drawn], journal)
        self._metric.release()
        return [
            consensus_sample(sentence.src, samples, result["scores"][self._metric.name])
            for sentence, samples, result in zip(sentences, drawn, results, strict=True)
        ]


def generator_for(model: Model, settings: MbrSettings, corpus: Sequence[Sentence]) -> Generator:
    """Loads no weights."""
    return _MbrGenerator(model, settings, corpus) if settings.mbr else Generator(model, settings, beams=settings.beams)
