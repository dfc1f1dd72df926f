"""Named entities and discourse markers, after the analysis of Jin et al. (2023), with spaCy in place of annotations."""

from collections import Counter
from collections.abc import Sequence

import regex

from cplcore.corpus.corpus import Sentence
from cplcore.metrics.base import RatioMetric, Statistics
from cplcore.metrics.english import EnglishMetric, Tagged, count_phrases

_NAME_LABELS = ("PERSON", "NORP", "GPE", "FAC", "ORG", "WORK_OF_ART")  # as in BlonDe
MARKERS = {
    "contrast": "although, but, by comparison, conversely, however, in contrast, though, whereas, while, yet",
    "cause": "accordingly, as a result, consequently, for this reason, hence, so, thereby, therefore, thus",
    "condition": "as long as, assuming that, given that, if, provided that",
    "conjunction": "additionally, also, besides, else, furthermore, in addition, moreover, plus",
    "temporal": "after, before, next, once, then, until, when",
}


def _names(text: Tagged, labels: Sequence[str] = _NAME_LABELS) -> list[str]:
    return [regex.sub(r"^[Tt]he |'s$", "", name) for name, label in text.entities if label in labels]


def _mentions(name: str, text: str | None) -> int:
    return len(regex.findall(rf"(?<!\w){regex.escape(name)}(?!\w)", text or ""))


class InstanceMetric(EnglishMetric, RatioMetric):
    """The share of the reference's instances that the output gets right."""

    def counts(self, sums: Statistics) -> dict[str, int]:
        return {"instances": round(sums[1])}


class MarkerAccuracy(InstanceMetric):
    """A marker is right if the output has one of its category that no other has claimed."""

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        phrases = {kind: own for kind, own in MARKERS.items() if self.name in ("markers", f"markers-{kind}")}
        rows = []
        for reference, output in zip(self.tag(s.ref for s in sentences), self.tag(outputs), strict=True):
            wanted = count_phrases(reference, phrases)
            rows.append(((wanted & count_phrases(output, phrases)).total(), wanted.total()))
        return self._table(rows)


class EntityAccuracy(InstanceMetric):
    """A mention of a person is right if the output spells the name as the reference does."""

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        rows = []
        for reference, output in zip(self.tag(s.ref for s in sentences), outputs, strict=True):
            wanted = Counter(_names(reference, ["PERSON"]))
            rows.append((sum(min(count, _mentions(name, output)) for name, count in wanted.items()), wanted.total()))
        return self._table(rows)


class EntityConsistency(InstanceMetric):
    """An instance is a name in two neighbouring references. It is right if both outputs render it alike."""

    needs_documents = True

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        references, translations = self.tag(s.ref for s in sentences), self.tag(outputs)
        rows = [(0, 0)] * len(sentences)
        for own in range(1, len(sentences)):
            before = own - 1
            if sentences[before].doc != sentences[own].doc or sentences[before].index >= sentences[own].index:
                continue
            repeated = {name for name in _names(references[own]) if _mentions(name, sentences[before].ref)}
            places = Counter(sum(_mentions(name, outputs[n]) > 0 for n in (before, own)) for name in repeated)
            # Another spelling is consistent too: a name in both outputs and neither reference stands in for one.
            respelt = {
                name
                for name in _names(translations[own])
                if name in _names(translations[before])
                and not any(_mentions(name, sentences[n].ref) for n in (before, own))
            }
            rows[own] = places[2] + min(places[0], len(respelt)), len(repeated)
        return self._table(rows)
