"""The metrics that count features of English text, as spaCy tags it: BlonDe, named entities and discourse markers."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.languages import language_code
from cplcore.metrics import UnsupportedDirection
from cplcore.metrics.base import Metric, RatioMetric, Statistics
from cplcore.metrics.pretrained import files_digest, files_in, naming_load_errors
from cplcore.runtime.errors import UserError, require_extra
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings

_CACHED_TEXTS = 50_000


class TaggedText(NamedTuple):
    words: list[str]
    tags: list[str]  # Penn Treebank
    entities: list[tuple[str, str]]  # text and label


@cache
def _load_pipeline(name: str) -> tuple[Any, str, dict[str, TaggedText]]:
    """Return spaCy's pipeline, the hash of its files, and a cache of tagged texts. All these metrics share them."""
    import spacy

    if not (Path(name).is_dir() or spacy.util.is_package(name)):
        raise UserError(
            f"the spaCy pipeline {name} is neither a folder nor installed; run: python -m spacy download {name}"
        )
    with naming_load_errors(name, Path(name).rglob("*")):
        nlp: Any = spacy.load(name, exclude=["parser", "lemmatizer"])
    return nlp, files_digest(*files_in(nlp.path, ["*", *(f"{part}/**/*" for part in ("vocab", *nlp.pipe_names))])), {}


class EnglishMetric(Metric):
    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        if not settings.tgt_lang or language_code(settings.tgt_lang) != "en":
            raise UnsupportedDirection(
                f"the metric {name} is defined for translations into English alone (--tgt-lang en)"
            )
        require_extra(f"the metric {name}", "metrics", "spacy")
        self.name = name
        self._nlp, files, self._tagged = _load_pipeline(settings.metric_settings(name)["model"])
        meta = self._nlp.meta
        self.signature = f"{name}|spacy:{meta['lang']}_{meta['name']}-{meta['version']}|files:{files}|case:mixed"

    def tag(self, texts: Iterable[str | None]) -> list[TaggedText]:
        strings = [text or "" for text in texts]
        if len(self._tagged) > _CACHED_TEXTS:
            self._tagged.clear()
        new = [text for text in dict.fromkeys(strings) if text not in self._tagged]
        for text, doc in zip(new, self._nlp.pipe(new), strict=True):
            entities = [(entity.text.removesuffix("’s"), entity.label_) for entity in doc.ents]
            self._tagged[text] = TaggedText([token.text for token in doc], [token.tag_ for token in doc], entities)
        return [self._tagged[text] for text in strings]


def _ngrams(words: Sequence[str], order: int) -> Counter[str]:
    return Counter(" ".join(words[start : start + order]) for start in range(len(words) - order + 1))


def _count_markers(text: TaggedText, markers: dict[str, str]) -> Counter[str]:
    """Count each category's markers, ignoring case. They are listed with commas, and have up to four words."""
    lowered = [word.lower() for word in text.words]
    ngrams = sum((_ngrams(lowered, order) for order in range(1, 5)), Counter[str]())
    return Counter({category: sum(ngrams[m] for m in listed.split(", ")) for category, listed in markers.items()})


# ---- BlonDe (Jiang et al., 2022), with the features and weights of its authors' code ----

_CATEGORIES = ("tense", "pronoun", "entity", "dm")
_ORDERS = (1, 2, 3, 4)
_MIN_RATIO = 1e-5  # the floor of a recall or precision in the geometric mean
_VERB_TAGS = ("VB", "VBD", "VBG", "VBN", "VBP", "VBZ", "MD")
# Neuter and plural pronouns, like entities that are no person, have a weight of 0.
_PRONOUNS = {
    **dict.fromkeys(("he", "him", "his", "himself", "He", "Him", "His", "Himself"), "masculine"),
    **dict.fromkeys(("she", "her", "hers", "herself", "She", "Her", "Hers", "Herself"), "feminine"),
}
_BLONDE_MARKERS = {
    "comparison": "although, but, by comparison, by contrast, conversely, however, in contrast, on the other hand, "
    "still, though, whereas, while, yet",
    "cause": "accordingly, as a result, because, consequently, for this reason, hence, if, in consequence, since, so, "
    "thereby, therefore, thus",
    "conjunction": "additionally, also, besides, in addition, moreover, plus",
    "asynchronous": "after, afterward, before, later, next, once, then, until, when",
    "synchronous": "meantime, meanwhile, simultaneously",
}


def _features(text: TaggedText) -> list[Counter[str]]:
    """Return the counts for each of `_CATEGORIES`, and then for each n-gram order."""
    return [
        Counter(tag for tag in text.tags if tag in _VERB_TAGS),
        Counter(_PRONOUNS[word] for word in text.words if word in _PRONOUNS),
        Counter(name for name, label in text.entities if label == "PERSON"),
        _count_markers(text, _BLONDE_MARKERS),
        *(_ngrams(text.words, order) for order in _ORDERS),
    ]


def _mean_ratio(matches: list[float], totals: list[float]) -> float:
    """Return the geometric mean over the categories that occur and all n-gram orders, smoothed as in BLEU."""
    counts, smoothing = list(zip(matches, totals, strict=True)), 1.0
    ratios = [match / total for match, total in counts[: len(_CATEGORIES)] if total]
    for match, total in counts[len(_CATEGORIES) :]:
        if not match:
            smoothing /= 2
            match = smoothing * len(_ORDERS)  # the authors smooth counts that are already weighted by 1/4
        ratios.append(match / total if total else 0)
    return math.exp(sum(math.log(max(ratio, _MIN_RATIO)) for ratio in ratios) / len(ratios))


class Blonde(EnglishMetric):
    """The statistics are, for each feature, its matches, its count in the reference and its count in the output."""

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        rows = []
        for reference, output in zip(self.tag(s.ref for s in sentences), self.tag(outputs), strict=True):
            pairs = zip(_features(reference), _features(output), strict=True)
            rows.append([counts.total() for ref, hyp in pairs for counts in (ref & hyp, ref, hyp)])
        return np.array(rows, np.float64)

    def aggregate(self, sums: Statistics) -> float:
        matches, in_reference, in_output = sums.reshape(-1, 3).T.tolist()
        if self.name == "blonde":
            recall, precision = _mean_ratio(matches, in_reference), _mean_ratio(matches, in_output)
            return 200 * recall * precision / (recall + precision)
        category = _CATEGORIES.index(self.name.removeprefix("blonde-"))
        total = in_reference[category] + in_output[category]
        return 200 * matches[category] / total if total else math.nan


# ---- Names and discourse markers, after Jin et al. (2023), with spaCy in place of annotations ----

_NAME_LABELS = ("PERSON", "NORP", "GPE", "FAC", "ORG", "WORK_OF_ART")  # as in BlonDe
_MARKERS = {
    "contrast": "although, but, by comparison, conversely, however, in contrast, though, whereas, while, yet",
    "cause": "accordingly, as a result, consequently, for this reason, hence, so, thereby, therefore, thus",
    "condition": "as long as, assuming that, given that, if, provided that",
    "conjunction": "additionally, also, besides, else, furthermore, in addition, moreover, plus",
    "temporal": "after, before, next, once, then, until, when",
}


def _names(text: TaggedText, labels: Sequence[str] = _NAME_LABELS) -> list[str]:
    return [regex.sub(r"^[Tt]he |'s$", "", name) for name, label in text.entities if label in labels]


def _mentions(name: str, text: str | None) -> int:
    return len(regex.findall(rf"(?<!\w){regex.escape(name)}(?!\w)", text or ""))


class InstanceAccuracy(EnglishMetric, RatioMetric):
    """Finds instances in the reference, and reports the share that the output gets right."""

    def counts(self, sums: Statistics) -> dict[str, int]:
        return {"instances": round(sums[1])}


class MarkerAccuracy(InstanceAccuracy):
    """A marker is right if the output has one of the same category that no other marker has matched."""

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        category = self.name.partition("-")[2]
        markers, rows = {category: _MARKERS[category]} if category else _MARKERS, []
        for reference, output in zip(self.tag(s.ref for s in sentences), self.tag(outputs), strict=True):
            expected = _count_markers(reference, markers)
            rows.append(((expected & _count_markers(output, markers)).total(), expected.total()))
        return self._table(rows)


class EntityAccuracy(InstanceAccuracy):
    """A mention of a person is right if the output spells the name as the reference does."""

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        rows = []
        for reference, output in zip(self.tag(s.ref for s in sentences), outputs, strict=True):
            names = Counter(_names(reference, ["PERSON"]))
            rows.append((sum(min(count, _mentions(name, output)) for name, count in names.items()), names.total()))
        return self._table(rows)


class EntityConsistency(InstanceAccuracy):
    """An instance is a name in two neighbouring references. It is right if both outputs render it alike."""

    needs_documents = True

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        references, translations = self.tag(s.ref for s in sentences), self.tag(outputs)
        rows = [(0, 0)] * len(sentences)
        for i, (previous, sentence) in enumerate(pairwise(sentences), 1):
            if previous.doc != sentence.doc or previous.index >= sentence.index:
                continue
            repeated = {name for name in _names(references[i]) if _mentions(name, previous.ref)}
            # For each name, how many of the two outputs have it.
            hits = [sum(_mentions(name, output) > 0 for output in outputs[i - 1 : i + 1]) for name in repeated]
            # Another spelling is consistent too: a name in both outputs and neither reference replaces a missing one.
            in_both = set(_names(translations[i - 1])) & set(_names(translations[i]))
            respelt = [name for name in in_both if not (_mentions(name, previous.ref) or _mentions(name, sentence.ref))]
            rows[i] = hits.count(2) + min(hits.count(0), len(respelt)), len(repeated)
        return self._table(rows)
