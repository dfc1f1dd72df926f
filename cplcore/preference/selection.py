"""Making pairs.jsonl: select each sentence's pairs by the rules in `method.py`, and count what was left out.

Around those rules stand two guards against drift: optional filters on a candidate's length and repetition, and a
warning where length alone predicts which text is chosen.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import regex

from cplcore.corpus.directions import DirectionFilter
from cplcore.defaults import PREFERENCE_SENTENCES, as_flags, filter_defaults
from cplcore.evaluation.faults import translation_fault
from cplcore.method import KINDS, PairFilters, ProposedPair, propose_pairs, reason_to_drop
from cplcore.metrics import COMET_FAMILY, METRICS
from cplcore.metrics.loading import MetricChoice, metric_name
from cplcore.metrics.ranking import consensus_name
from cplcore.preference.candidates import rank_by_metric
from cplcore.preference.records import (
    CANDIDATES_FILE,
    FROM_MODEL,
    FROM_REFERENCE,
    PAIRS_FILE,
    Candidate,
    CandidateSet,
    Pair,
    Records,
    store_records,
)
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import StrPath
from cplcore.runtime.run_folder import RunFolder
from cplcore.settings import DEFAULT_RANKING, GrpoSettings, MetricModels, SelectSettings

ALL_DIRECTIONS: dict[str, Any] = {"src_lang": None, "tgt_lang": None}  # the settings that filter out no direction
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー、-〿！-／：-？]"
)
_NGRAM_BYTES = 12  # of UTF-8: about two words, whether of Latin letters or of Chinese characters
_SIGNIFICANCE = 0.001
_MIN_BIASED_SHARE = 2 / 3  # with many sentences, a harmless bias is significant too

# ---- Guards ----


def count_words(text: str) -> float:
    """Count the words between white space. In scripts written without spaces, two characters are one word."""
    spaced, unspaced_characters = _UNSPACED.subn(" ", text)
    return len(spaced.split()) + unspaced_characters / 2


def repetition(text: str) -> float:
    """Return the share of byte n-grams that occurred earlier: near 0.5 for a text said twice, and 1 for a loop."""
    data = " ".join(text.casefold().split()).encode(errors="replace")
    ngrams = [data[start : start + _NGRAM_BYTES] for start in range(len(data) - _NGRAM_BYTES + 1)]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0


def reason_to_remove(text: str, src: str, ref: str | None, settings: SelectSettings | GrpoSettings) -> str | None:
    """Return why an output is no sound translation, if it is empty, is a copy or fails a guard."""
    baseline = ref if ref and ref.strip() else src
    if fault := translation_fault(text, src, ref):
        return fault
    if settings.max_repetition is not None and repetition(text) - repetition(baseline) > settings.max_repetition:
        return "repetitive"
    if settings.min_length_ratio and count_words(text) < settings.min_length_ratio * count_words(baseline):
        return "length ratio too low"
    if settings.max_length_ratio and count_words(text) > settings.max_length_ratio * count_words(baseline):
        return "length ratio too high"
    return None


def sign_test(wins: int, losses: int) -> float:
    """Return the chance that a fair coin gives so uneven a count, either way."""
    total = wins + losses
    scale = math.lgamma(total + 1) - total * math.log(2)
    tail = (math.exp(scale - math.lgamma(k + 1) - math.lgamma(total - k + 1)) for k in range(min(wins, losses) + 1))
    return min(1.0, 2 * math.fsum(tail))


@dataclass
class PairLengths:
    """How long the chosen and rejected texts are. A sentence's pairs share texts, so each sentence has one vote."""

    chosen_characters: int = 0
    rejected_characters: int = 0
    prefer_longer: int = 0
    prefer_shorter: int = 0

    def add_sentence(self, pairs: Sequence[Pair]) -> None:
        chosen, rejected = sum(len(pair.chosen) for pair in pairs), sum(len(pair.rejected) for pair in pairs)
        self.chosen_characters += chosen
        self.rejected_characters += rejected
        self.prefer_longer += chosen > rejected
        self.prefer_shorter += chosen < rejected

    def __str__(self) -> str:
        excess = self.chosen_characters / max(1, self.rejected_characters) - 1
        return (
            f"the chosen are {abs(excess):.1%} {'shorter' if excess < 0 else 'longer'} than the rejected"
            f", in characters; longer in {self.prefer_longer} sentences and shorter in {self.prefer_shorter}"
        )

    def warning(self) -> str | None:
        votes = self.prefer_longer, self.prefer_shorter
        if max(votes) < _MIN_BIASED_SHARE * sum(votes) or sign_test(*votes) >= _SIGNIFICANCE:
            return None
        side, remedy = ("longer", "--max-length-ratio") if votes[0] > votes[1] else ("shorter", "--min-length-ratio")
        return (
            f"length alone predicts the choice: the {side} text is chosen in {max(votes)} of {sum(votes)} sentences, "
            f"so training may only teach {side} outputs; try {remedy} or another --metric"
        )


# ---- The pairs of one sentence ----


@dataclass
class SelectionCounts:
    """Each sentence adds one to `pairs` or `dropped_pairs` for each of the four kinds."""

    sentences: int = 0
    removed_candidates: Counter[str] = field(default_factory=Counter)
    pairs: Counter[str] = field(default_factory=Counter)
    dropped_pairs: Counter[str] = field(default_factory=Counter)
    chosen_origins: Counter[str] = field(default_factory=Counter)
    rejected_origins: Counter[str] = field(default_factory=Counter)


def sentence_pairs(sentence: CandidateSet, settings: SelectSettings, counts: SelectionCounts) -> list[Pair]:
    """Return at most four pairs from one sentence's scored candidates, and count what was left out."""
    filters = PairFilters._make(getattr(settings, name) for name in PairFilters._fields)

    def propose(candidates: list[Candidate]) -> list[ProposedPair[Candidate]]:
        return list(propose_pairs(candidates, sentence.prompts, settings.cross_losers))

    def passing(proposals: list[ProposedPair[Candidate]]) -> list[ProposedPair[Candidate]]:
        return [pair for pair in proposals if not reason_to_drop(pair, filters, count_words)]

    counts.sentences += 1
    usable = []
    for candidate in sentence.candidates:
        if fault := reason_to_remove(candidate.text, sentence.src, sentence.ref, settings):
            counts.removed_candidates[fault] += 1
        else:
            usable.append(candidate)

    proposals = propose(usable)
    without_reference = [candidate for candidate in usable if candidate.origin != FROM_REFERENCE]
    if len(without_reference) < len(usable):
        # Where the filters drop a pair with the reference, the pair that it displaced may stand. Later entries win.
        by_kind = {pair.kind: pair for pair in (*proposals, *passing(propose(without_reference)), *passing(proposals))}
        proposals = [by_kind[kind] for kind in KINDS if kind in by_kind]
    if len(proposals) < len(KINDS):
        counts.dropped_pairs["no candidate to reject"] += len(KINDS) - len(proposals)
    pairs = []
    for proposal in proposals:
        if reason := reason_to_drop(proposal, filters, count_words):
            counts.dropped_pairs[reason] += 1
            continue
        chosen, rejected = proposal.chosen, proposal.rejected
        counts.pairs[proposal.kind] += 1
        counts.chosen_origins[chosen.origin] += 1
        counts.rejected_origins[rejected.origin] += 1
        pairs.append(
            Pair(
                doc=sentence.doc,
                index=sentence.index,
                kind=proposal.kind,
                chosen_prompt=sentence.prompts[proposal.condition],
                chosen=chosen.text,
                chosen_score=chosen.score,
                chosen_origin=chosen.origin,
                rejected_prompt=sentence.prompts[rejected.condition or proposal.condition],
                rejected=rejected.text,
                rejected_score=rejected.score,
                rejected_origin=rejected.origin,
                rejected_cut_off=rejected.cut_off,
            )
        )
    return pairs


# ---- The pairs of a file ----


def select_pairs(
    candidates: StrPath | Iterable[Any],
    settings: SelectSettings,
    folder: RunFolder,
    metric: MetricChoice | None = None,
    consensus: bool = False,
) -> list[Pair] | Records[Pair]:
    """Return the candidates' pairs, and write them to the folder. Without a `metric`, their stored scores count."""
    if consensus and metric is None:
        metric = DEFAULT_RANKING
    records, counts, lengths = Records(CandidateSet, candidates), SelectionCounts(), PairLengths()
    sentences = iter(records if metric is None else rank_by_metric(records, metric, consensus, settings, folder))
    first_sentences = list(islice(sentences, PREFERENCE_SENTENCES))
    settings = settings.model_copy(update=_default_filters(first_sentences, settings))
    at_length_limit = Counter(folder.record.get("counts", {}).get("candidates"))  # so far, the metric's limit

    def all_pairs() -> Iterator[Pair]:
        is_mix = _may_mix_directions(records)  # only then do the pairs name their directions
        directions = DirectionFilter(records.source, settings.direction, both_directions=False)
        for sentence in chain(first_sentences, sentences):
            if is_mix and directions.keep(sentence.src_lang or "", sentence.tgt_lang or "") is None:
                continue
            at_length_limit["cut off"] += sum(candidate.cut_off for candidate in sentence.candidates)
            languages = {"src_lang": sentence.src_lang, "tgt_lang": sentence.tgt_lang} if is_mix else {}
            selected = sentence_pairs(sentence, settings, counts)
            lengths.add_sentence(selected)
            yield from (pair.model_copy(update=languages) for pair in selected)
        directions.require_some()
        directions.report()
        if not counts.pairs:
            raise _no_pairs_error(counts, records.path)
        if warning := lengths.warning():
            log.warning("%s", warning)

    folder.claim([PAIRS_FILE])
    pairs = store_records(Pair, all_pairs(), folder, PAIRS_FILE)
    if not folder.is_recorded:  # it is, where the same command has just sampled into it
        _record_provenance(folder, metric, consensus)
    filters = {name: value for name, value in settings if name not in MetricModels.model_fields}
    filters |= {name: None for name, value in filters.items() if value in (-math.inf, math.inf)}  # JSON has no infinity
    folder.save_record(filters, counts=vars(counts) | {"candidates": at_length_limit}, lengths=vars(lengths))
    return pairs


def _default_filters(sentences: list[CandidateSet], settings: SelectSettings) -> dict[str, Any]:
    """Choose the filters that the user did not set, to suit the metric that ranked a file's first `sentences`.

    Scores that name no metric keep the paper's filters.
    """
    given = settings.model_fields_set
    if "preset" in given:
        return {}
    candidates = [candidate for sentence in sentences for candidate in sentence.candidates]
    stored_names = candidates[0].scores if candidates else ()
    ranked_by = (name for name in stored_names if all(c.scores.get(name) == c.score for c in candidates))
    metric = next(ranked_by, "").removesuffix(consensus_name(""))
    has_reference = any(candidate.origin == FROM_REFERENCE for candidate in candidates)
    suited = filter_defaults(metric in COMET_FAMILY, metric in METRICS, len(sentences), has_reference) if metric else {}
    defaults = {name: value for name, value in suited.items() if name not in given}
    values = dict(settings) | defaults
    for low, high in (("min_margin", "max_margin"), ("min_words", "max_words")):
        if values[low] > values[high]:  # the bound that the user gave wins over the default one
            defaults |= {low: 0} if high in given else {high: math.inf}
    if defaults:
        log.info("for %s and these sentences, chose %s", metric or "these scores", as_flags(defaults))
    return defaults


def _may_mix_directions(records: Records[CandidateSet]) -> bool:
    if records.path and not records.path.is_file():
        return True  # a pipe cannot be read twice to tell
    directions = ((record.src_lang, record.tgt_lang) for record in records)
    first = next(directions, None)
    return any(direction != first for direction in directions)


def _record_provenance(folder: RunFolder, metric: MetricChoice | None, consensus: bool) -> None:
    """Selecting again in the same folder replaces run.json, which must still say how the candidates were sampled."""
    folder.record["settings"] |= {"metric": "score" if metric is None else metric_name(metric), "consensus": consensus}
    sampled_with = folder.previous.get("sampled_with", folder.previous.get("settings", {}))
    if sampled_with.get("model") and folder.on_main(lambda path: (path / CANDIDATES_FILE).is_file()):
        folder.record["sampled_with"] = sampled_with


def _no_pairs_error(counts: SelectionCounts, path: Path | None) -> UserError:
    advice = f"select again with --candidates {path} and looser filters" if path else "select again with looser filters"
    if "cut off" in counts.dropped_pairs:
        advice += ", or sample with a higher --length-ratio or --max-new-tokens"
    return UserError(
        f"no pair survives from {counts.sentences} sentences (removed candidates: "
        f"{_format_counts(counts.removed_candidates)}; dropped pairs: {_format_counts(counts.dropped_pairs)}); {advice}"
    )


def describe_selection(record: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that `cpl sample` prints, from the record that `select_pairs` made."""
    counts = record["counts"]
    yield f"{counts['pairs'].total()} pairs from {counts['sentences']} sentences: {_format_counts(counts['pairs'])}"
    if {*counts["chosen_origins"], *counts["rejected_origins"]} != {FROM_MODEL}:
        yield f"chosen from: {_format_counts(counts['chosen_origins'])}"
        yield f"rejected from: {_format_counts(counts['rejected_origins'])}"
    yield str(PairLengths(**record["lengths"]))
    yield f"removed candidates: {_format_counts(counts['removed_candidates'])}"
    yield f"dropped pairs: {_format_counts(counts['dropped_pairs'])}"
    if counts["candidates"].total():
        yield f"candidates at a length limit: {_format_counts(counts['candidates'])}"


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common() if count) or "none"
