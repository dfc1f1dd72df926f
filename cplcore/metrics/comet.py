"""COMET, d-COMET, their mean, and the other models of unbabel-comet."""

from collections.abc import Sequence
from functools import cached_property
from importlib import metadata
from itertools import islice
from weakref import WeakValueDictionary

import numpy as np
import torch

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.formats.segment import Segment
from cplcore.corpus.languages import language_code
from cplcore.metrics import COMET_WITH_CONTEXT, model_slot
from cplcore.metrics.base import ByName, RatioMetric, Statistics
from cplcore.metrics.comet_checkpoint import CometCheckpoint
from cplcore.metrics.comet_model import CometModel, Embedded, Text, Triple
from cplcore.metrics.pretrained import files_digest
from cplcore.runtime.cache import cached
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.ranks import Ranks
from cplcore.settings import Direction, MetricSettings

CONTEXT_SENTENCES = {"paper": 2, "released": 5}
_WINDOW = 2048  # outputs that are scored together
_KEPT_EMBEDDINGS = 32768  # so that a test set's sources and references serve one system after another
_in_use = WeakValueDictionary[tuple[str, torch.device], CometModel]()  # so that COMET and d-COMET share one model


def _in_context(segment: str, earlier: Sequence[str], recipe: str) -> Text:
    """The parts of `" </s> ".join([*earlier, segment])`, or of the released recipe, between their separators."""
    if not earlier:
        return Text((), segment)
    first, *others = ["\n".join(earlier)] if recipe == "released" else earlier
    return Text((f"{first} ", *(f" {text} " for text in others)), f" {segment}")


def _facing(row: Segment, direction: Direction) -> Segment:
    """A chat's turn in the opposite direction changes sides, so that each text has its context in its own language."""
    if row.direction == direction or not all((*row.direction, *direction)):
        return row
    theirs, ours = (list(map(language_code, own.languages.values())) for own in (row.direction, direction))
    return row._replace(src=row.ref or "", ref=row.src) if ours != theirs == ours[::-1] else row


class CometMetric(RatioMetric):
    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        self.name, self.device, self._recipe = name, ranks.device, settings.comet_context
        self._with_context, self._dtype = name in COMET_WITH_CONTEXT, settings.comet_dtype or "float32"
        self._skip = settings.comet_skip if name == "d-comet" else 0
        self._parts = ("comet", "d-comet") if name == "comet-mean" else (name,)
        model = settings.metric_settings(name)["model"]
        self._checkpoint = checkpoint = CometCheckpoint(name, model)
        if self._with_context and not (checkpoint.pools_by_average and checkpoint.reads_reference):
            raise UserError(f"{name} needs a reference-based regression model with average pooling; {model} is none")
        if name == "cometkiwi" and not checkpoint.can_go_without_reference:
            raise UserError(f"cometkiwi is reference-free, but {model} needs references")
        self.needs_reference = checkpoint.reads_reference and name != "cometkiwi"
        self.needs_source = checkpoint.reads_source
        self.tallies = ("over-long", "context cut") if self._with_context else ("over-long",)
        self._known: dict[Text, Embedded] = {}
        self._said_no_documents = False

    @cached_property
    def _version(self) -> str:
        files = f"weights:{files_digest(self._checkpoint.file)}|config:{files_digest(*self._checkpoint.setting_files)}"
        return f"model:{self._checkpoint.name}|{files}"

    @cached_property
    def signature(self) -> str:  # type: ignore[override]
        context = f"|context:{self._recipe}" * self._with_context + f"|skip:{self._skip}" * bool(self._skip)
        dtype = f"|dtype:{self._dtype}" * (self._dtype != "float32")
        return f"{self.name}|{self._version}{dtype}{context}|unbabel-comet:{metadata.version('unbabel-comet')}"

    @cached_property
    def model(self) -> CometModel:
        key = self._version, self.device

        def shared() -> CometModel:
            model = _in_use.get(key) or CometModel(self._checkpoint, self.device)
            return _in_use.setdefault(key, model)

        return cached(model_slot(self.name), key, shared)

    def release(self) -> None:
        self._known.clear()
        if "model" in vars(self):
            self.model.park()

    def _triple(self, sentence: Sentence, output: str, part: str) -> Triple:
        count = CONTEXT_SENTENCES[self._recipe] if part == "d-comet" else 0
        earlier = [_facing(row, sentence.direction) for row in islice(sentence.preceding(), count)][::-1]
        references = [row.ref for row in earlier if row.ref and row.ref.strip()]
        return Triple(
            mt=_in_context(output, references, self._recipe),
            src=_in_context(sentence.src, [row.src for row in earlier if row.src.strip()], self._recipe),
            ref=_in_context(sentence.ref or "", references, self._recipe) if self.needs_reference else None,
        )

    def _score(
        self, sentences: Sequence[Sentence], outputs: Sequence[str], keep: bool
    ) -> tuple[Statistics, Statistics]:
        """The scores [outputs, parts], and the flags [outputs, tallies]."""
        if self._with_context and not self._said_no_documents and any(s.doc is None for s in sentences):
            self._said_no_documents = True
            log.warning("the corpus has no documents, so d-COMET has no context and equals COMET")
        pairs, scored = list(zip(sentences, outputs, strict=True)), []
        known = self._known if keep else {}
        for start in range(0, len(pairs), _WINDOW):
            triples = [self._triple(*pair, part) for pair in pairs[start : start + _WINDOW] for part in self._parts]
            if len(self._known) > _KEPT_EMBEDDINGS:
                self._known.clear()
            scored += self.model.score(triples, known, getattr(torch, self._dtype))
        table = np.array(scored, np.float64).reshape(len(pairs), len(self._parts), 3)
        if not np.isfinite(table).all():
            raise UserError(f"{self._checkpoint.name} gave a score that is not a number; its weights may be damaged")
        return table[:, :, 0], table[:, :, 1 : 1 + len(self.tallies)].max(1)

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ByName:
        scores, flags = self._score(sentences, outputs, keep=False)
        parts = dict(zip(self._parts, scores.T.tolist(), strict=True))
        return parts | {self.name: scores.mean(1).tolist()} | dict(zip(self.tallies, flags.T.tolist(), strict=True))

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        scores, flags = self._score(sentences, outputs, keep=True)
        rows = np.column_stack([scores.mean(1), np.ones(len(scores)), flags])
        rows[[sentence.doc is not None and sentence.index < self._skip for sentence in sentences]] = 0
        return rows
