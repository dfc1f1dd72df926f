"""BlonDe (Jiang et al., 2022) and its categories, with the features and weights of its authors' code."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from cplcore.corpus.corpus import Sentence
from cplcore.metrics.base import Statistics
from cplcore.metrics.english import EnglishMetric, Tagged, count_phrases, ngrams

_CATEGORIES = ("tense", "pronoun", "entity", "dm")
_ORDERS = (1, 2, 3, 4)
_FLOOR = 1e-5  # of a recall or precision, in the geometric mean
_VERB_TAGS = ("VB", "VBD", "VBG", "VBN", "VBP", "VBZ", "MD")
# Neuter and plural pronouns, like entities that are no person, have a weight of 0.
_PRONOUNS = {
    spelling: gender
    for gender, words in {"masculine": "he him his himself", "feminine": "she her hers herself"}.items()
    for word in words.split()
    for spelling in (word, word.capitalize())
}
_MARKERS = {
    "comparison": "although, but, by comparison, by contrast, conversely, however, in contrast, on the other hand, "
    "still, though, whereas, while, yet",
    "cause": "accordingly, as a result, because, consequently, for this reason, hence, if, in consequence, since, so, "
    "thereby, therefore, thus",
    "conjunction": "additionally, also, besides, in addition, moreover, plus",
    "asynchronous": "after, afterward, before, later, next, once, then, until, when",
    "synchronous": "meantime, meanwhile, simultaneously",
}


def _features(text: Tagged) -> list[Counter[str]]:
    return [
        Counter(tag for tag in text.tags if tag in _VERB_TAGS),
        Counter(_PRONOUNS[word] for word in text.words if word in _PRONOUNS),
        Counter(name for name, label in text.entities if label == "PERSON"),
        count_phrases(text, _MARKERS),
        *(ngrams(text.words, order) for order in _ORDERS),
    ]


def _mean_ratio(matches: list[float], totals: list[float]) -> float:
    """The geometric mean over the categories that occur and all n-gram orders, smoothed as in BLEU."""
    split, halving = len(_CATEGORIES), 1.0
    ratios = [match / total for match, total in zip(matches[:split], totals[:split], strict=True) if total]
    for match, total in zip(matches[split:], totals[split:], strict=True):
        halving /= 1 if match else 2
        # The authors smooth counts that are already weighted by 1/4.
        ratios.append((match or halving * len(_ORDERS)) / total if total else 0)
    return math.exp(sum(math.log(max(ratio, _FLOOR)) for ratio in ratios) / len(ratios))


class BlondeMetric(EnglishMetric):
    """Its statistics are each feature's matches, count in the reference and count in the output."""

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        rows = []
        for reference, output in zip(self.tag(s.ref for s in sentences), self.tag(outputs), strict=True):
            pairs = zip(_features(reference), _features(output), strict=True)
            rows.append([count.total() for wanted, found in pairs for count in (wanted & found, wanted, found)])
        return np.array(rows, np.float64)

    def aggregate(self, sums: Statistics) -> float:
        matches, wanted, found = sums.reshape(-1, 3).T.tolist()
        if self.name == "blonde":
            recall, precision = _mean_ratio(matches, wanted), _mean_ratio(matches, found)
            return 200 * recall * precision / (recall + precision)
        own = _CATEGORIES.index(self.name.removeprefix("blonde-"))
        return 200 * matches[own] / (wanted[own] + found[own]) if wanted[own] + found[own] else math.nan
