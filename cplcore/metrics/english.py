"""The base of metrics that count features of English text, as spaCy tags it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cplcore.corpus.languages import language_code
from cplcore.metrics import NotForDirection
from cplcore.metrics.base import Metric
from cplcore.metrics.pretrained import files_digest, files_in, loading
from cplcore.runtime.errors import UserError, require_extra
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings

_KEPT_TEXTS = 50_000


class Tagged(NamedTuple):
    words: list[str]
    tags: list[str]  # Penn Treebank
    entities: list[tuple[str, str]]  # text and label


def count_phrases(text: Tagged, phrases: dict[str, str]) -> Counter[str]:
    """For each kind, how often any of its `phrases` stands in `text`, in any case. Each has up to four words."""
    lowered = [word.lower() for word in text.words]
    found = sum((ngrams(lowered, order) for order in range(1, 5)), Counter[str]())
    return Counter({kind: sum(found[phrase] for phrase in own.split(", ")) for kind, own in phrases.items()})


def ngrams(words: Sequence[str], order: int) -> Counter[str]:
    return Counter(" ".join(words[start : start + order]) for start in range(len(words) - order + 1))


@cache
def _pipeline(name: str) -> tuple[Any, str, dict[str, Tagged]]:
    """spaCy's pipeline, its fingerprint and the texts that it has tagged, shared by these metrics and all systems."""
    import spacy

    if not (Path(name).is_dir() or spacy.util.is_package(name)):
        raise UserError(
            f"the spaCy pipeline {name} is neither a folder nor installed; run: python -m spacy download {name}"
        )
    with loading(name, Path(name).rglob("*")):
        nlp: Any = spacy.load(name, exclude=["parser", "lemmatizer"])
    return nlp, files_digest(*files_in(nlp.path, ["*", *(f"{part}/**/*" for part in ("vocab", *nlp.pipe_names))])), {}


class EnglishMetric(Metric):
    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        if not settings.tgt_lang or language_code(settings.tgt_lang) != "en":
            raise NotForDirection(f"the metric {name} is defined for translations into English alone (--tgt-lang en)")
        require_extra(f"the metric {name}", "metrics", "spacy")
        self.name = name
        self._nlp, files, self._known = _pipeline(settings.metric_settings(name)["model"])
        meta = self._nlp.meta
        self.signature = f"{name}|spacy:{meta['lang']}_{meta['name']}-{meta['version']}|files:{files}|case:mixed"

    def tag(self, texts: Iterable[str | None]) -> list[Tagged]:
        wanted = [text or "" for text in texts]
        if len(self._known) > _KEPT_TEXTS:
            self._known.clear()
        new = [text for text in dict.fromkeys(wanted) if text not in self._known]
        for text, doc in zip(new, self._nlp.pipe(new), strict=True):
            entities = [(entity.text.removesuffix("’s"), entity.label_) for entity in doc.ents]
            self._known[text] = Tagged([token.text for token in doc], [token.tag_ for token in doc], entities)
        return [self._known[text] for text in wanted]
