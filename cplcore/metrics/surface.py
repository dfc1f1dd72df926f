"""BLEU, chrF, chrF++ and TER, computed by sacrebleu."""

import copy
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache, partial
from http.client import HTTPException
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.tokenizers import tokenizer_spm

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.languages import language_code, require_language
from cplcore.metrics import UnsupportedDirection
from cplcore.metrics.base import Metric, ScoresByName, Statistics
from cplcore.prompts.vocabulary import is_whole_model
from cplcore.runtime.errors import UserError, did_you_mean
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings

# Scripts without spaces between words. sacrebleu knows only zh, ja and ko, and would take a whole clause for a word.
_SCRIPT_TOKENIZERS = {
    **dict.fromkeys(("Hans", "Hant", "Hani"), "zh"),
    **dict.fromkeys(("Thai", "Laoo", "Khmr", "Mymr", "Tibt", "Lana", "Tale", "Talu", "Tavt", "Java", "Bali"), "char"),
    **dict.fromkeys(("Jpan", "Kana", "Hira", "Yiii"), "char"),
}


def _require_whole_download(tokenizer: str | None) -> None:
    """Refuse a partial download of a tokenizer's model: sacrebleu trusts whatever file has its name."""
    if model := tokenizer_spm.SPM_MODELS.get(tokenizer or ""):
        path = Path(tokenizer_spm.SACREBLEU_DIR, "models", model["url"].rpartition("/")[2])
        if path.is_file() and not is_whole_model(path):
            raise UserError(f"{path}: the {tokenizer} model is damaged or half downloaded; delete it and run again")


def _bleu(tgt_lang: str, tokenizer: str | None) -> BLEU:
    if tokenizer and tokenizer not in BLEU.TOKENIZERS:
        hint = did_you_mean(tokenizer, BLEU.TOKENIZERS)
        raise UserError(f"unknown BLEU tokenizer {tokenizer!r}{hint}; known: {', '.join(BLEU.TOKENIZERS)}")
    if not (tokenizer or tgt_lang):
        raise UnsupportedDirection("--tgt-lang is required, to choose BLEU's tokenizer")
    if not tokenizer and language_code(tgt_lang) not in BLEU._TOKENIZER_MAP:
        tokenizer = _SCRIPT_TOKENIZERS.get(require_language(tgt_lang).maximize().script or "")
    try:
        return BLEU(trg_lang=tgt_lang and language_code(tgt_lang), tokenize=tokenizer)
    except RuntimeError as error:  # Japanese and Korean need an extra, which the message names
        raise UserError(" ".join(str(error).split())) from None
    except (OSError, HTTPException) as error:
        raise UserError(f"sacrebleu cannot download the model of its {tokenizer} tokenizer: {error}") from None
    finally:
        _require_whole_download(tokenizer)


def _ter(tgt_lang: str | None) -> TER:
    if not tgt_lang:
        raise UnsupportedDirection("--tgt-lang is required, to choose TER's tokenizer")
    script = require_language(tgt_lang).maximize().script or ""
    is_asian = _SCRIPT_TOKENIZERS.get(script) == "zh" or script == "Jpan"
    if script in _SCRIPT_TOKENIZERS and not is_asian:
        raise UnsupportedDirection(f"TER counts words, and sacrebleu cannot split {tgt_lang} into any; use chrf")
    return TER(normalized=is_asian, asian_support=is_asian)


def _references(sentence: Sentence) -> list[str]:
    return [text for text in (sentence.ref, *sentence.segment.more_refs) if text]


def _occurrences(counts: Mapping[Any, int]) -> frozenset[Any]:
    """Return the n-grams with their repeats numbered, so that intersecting two such sets gives the clipped matches."""
    return frozenset([*counts, *((gram, n) for gram, count in counts.items() if count > 1 for n in range(1, count))])


class SurfaceMetric(Metric):
    """Holds two sacrebleu scorers: one for a corpus, and one for single sentences."""

    is_journaled = False

    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        self.name, self.higher_is_better = name, name != "ter"
        self._corpus: BLEU | CHRF | TER
        if name == "bleu":
            self._corpus = _bleu(settings.tgt_lang or "", settings.bleu_tokenizer)
        else:
            self._corpus = _ter(settings.tgt_lang) if name == "ter" else CHRF(word_order=2 if name == "chrf++" else 0)
        self._sentence = copy.copy(self._corpus)
        if isinstance(self._sentence, BLEU):
            self._sentence.effective_order = True
        self._cached_references: list[list[str]] = []
        self.prepare([])

    def prepare(self, test_set: Sequence[Sentence]) -> None:
        counts = {len(_references(sentence)) for sentence in test_set} - {0} or {1}
        # For the signature, in which -1 is "var"; sacrebleu sets it only when it scores.
        self._corpus.num_refs = min(counts) if len(counts) == 1 else -1
        self.signature = str(self._corpus.get_signature())

    def _ngrams(self, text: str) -> list[frozenset[Any]]:
        """Return the text's n-grams of each order."""
        text = unicodedata.normalize("NFC", text)  # how an accent is encoded must not decide between candidates
        counts: Any = self._sentence._extract_reference_info([self._sentence._preprocess_segment(text)])["ref_ngrams"]
        if isinstance(self._sentence, BLEU):
            orders = range(1, self._sentence.max_ngram_order + 1)
            return [_occurrences({gram: n for gram, n in counts.items() if len(gram) == order}) for order in orders]
        return list(map(_occurrences, counts[0]))

    def _sentence_score(self, output: list[frozenset[Any]], reference: list[frozenset[Any]]) -> float:
        rows = [(len(hyp), len(ref), len(hyp & ref)) for hyp, ref in zip(output, reference, strict=True)]
        if isinstance(self._sentence, BLEU):
            hyp_totals, ref_totals, matches = zip(*rows, strict=True)
            statistics = [hyp_totals[0], ref_totals[0], *matches, *hyp_totals]
        else:
            statistics = [count for row in rows for count in row]
        return self._sentence._compute_score_from_stats(statistics).score

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ScoresByName:
        """Return sacrebleu's `sentence_score`, but extract each text's n-grams once: a consensus pairs all with all."""
        pairs, ngrams = zip(sentences, outputs, strict=True), cache(self._ngrams)
        if isinstance(self._sentence, TER):  # turned, so that higher is better
            ter, nfc = self._sentence.sentence_score, partial(unicodedata.normalize, "NFC")
            return {self.name: [1 - ter(nfc(text), [nfc(s.ref or "")]).score / 100 for s, text in pairs]}
        return {self.name: [self._sentence_score(ngrams(text), ngrams(s.ref or "")) / 100 for s, text in pairs]}

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        references = [_references(sentence) or [""] for sentence in sentences]
        if references != self._cached_references:  # systems are scored in turn on the same sentences
            streams: Any = list(zip_longest(*references))  # None is sacrebleu's missing reference
            self._cached_references, self._corpus._ref_cache = references, self._corpus._cache_references(streams)
        return np.array(self._corpus._extract_corpus_statistics(outputs, None), np.float64)

    def aggregate(self, sums: Statistics) -> float:
        return self._corpus._compute_score_from_stats(sums.tolist()).score
