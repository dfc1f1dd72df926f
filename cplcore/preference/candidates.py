"""Making candidates.jsonl: sample under both conditions, add outside candidates, and score them all with a metric.

Scoring an existing file again needs no PyTorch, so what only sampling needs is imported inside its functions.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cplcore.corpus.corpus import Corpus, Segment, Sentence, no_references, place_in_documents
from cplcore.method import Condition
from cplcore.metrics import COMET_WITH_CONTEXT, part_names
from cplcore.metrics.base import Metric
from cplcore.metrics.loading import MetricChoice, metric_version
from cplcore.metrics.ranking import consensus_name, load_ranking_metric, score_sentences, try_metric
from cplcore.preference.records import (
    CANDIDATES_FILE,
    FROM_MODEL,
    FROM_REFERENCE,
    PAIRS_FILE,
    Candidate,
    CandidateSet,
    Records,
    store_records,
)
from cplcore.prompts.tokens import Prompt
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import StrPath, digest
from cplcore.runtime.journal import Journal
from cplcore.runtime.run_folder import RunFolder
from cplcore.settings import Direction, MetricModels, SampleSettings

if TYPE_CHECKING:
    from cplcore.decoding.generator import Generator, TaskSpec, Translation
    from cplcore.model.model import Model

SystemOutputs = Mapping[str, StrPath | Iterable[str]]  # by a system's name, its file or its texts
_Samples = dict[Condition, tuple[Prompt, list["Translation"]]]  # of one sentence
_NO_REFERENCE_ADVICE = "to go without, add --consensus, or use a --metric that needs none, such as cometkiwi"


def sample_candidates(
    model: Model,
    corpus: Corpus,
    metric_choice: MetricChoice,
    settings: SampleSettings,
    folder: RunFolder,
    systems: SystemOutputs | None = None,
) -> list[CandidateSet] | Records[CandidateSet]:
    """Return each sentence with its scored candidates, and write them to the folder."""
    from cplcore.decoding.generator import Generator
    from cplcore.decoding.sampler import Sampling

    settings = settings.with_defaults(model.prompting.languages_and_termbase)
    generator = Generator(model, settings, Sampling(settings.temperature, settings.top_k, settings.top_p))
    metric = load_ranking_metric(metric_choice, settings, model.ranks, corpus, settings.consensus)
    sentences = usable_sentences(corpus, metric.needs_reference)
    outside = outside_candidates(corpus, sentences, settings, systems)
    conditions = model.conditions_for(corpus, settings)
    folder.claim([CANDIDATES_FILE, PAIRS_FILE])
    try_metric(metric, sentences[0])
    metric.release()
    if settings.decodes:
        model.check_kernels()

    sampled = _sample(generator, sentences, conditions, settings, folder.journal)
    contexts = model.ranks.map_shards(sentences, lambda shard: list(map(model.prompter.context, shard)))
    texts = [
        [*(output.text for _, outputs in samples.values() for output in outputs), *by_origin.values()]
        for samples, by_origin in zip(sampled, outside, strict=True)
    ]
    records = map(_unscored_record, sentences, contexts, sampled, outside)  # made only as they are written
    candidates = _score_and_store(metric, sentences, texts, records, settings.consensus, settings, folder)
    used_settings = settings.model_dump(mode="json") | model.recorded_settings | {"metric": metric.name}
    folder.save_record(used_settings, **(generator.record() if settings.decodes else {}))
    return candidates


def usable_sentences(corpus: Corpus, needs_reference: bool) -> list[Sentence]:
    if needs_reference:
        if all(sentence.ref is None for sentence in corpus):
            raise UserError(f"{no_references(corpus.name)}; {_NO_REFERENCE_ADVICE}")
        return corpus.complete_sentences()
    sentences = [sentence for sentence in corpus if not sentence.is_context_only]
    if not (with_source := [sentence for sentence in sentences if sentence.src.strip()]):
        raise UserError(f"{corpus.name}: no row has a source")
    if dropped := len(sentences) - len(with_source):
        log.warning("%s: dropped %d of %d rows with an empty source", corpus.name, dropped, len(corpus))
    return with_source


def outside_candidates(
    corpus: Corpus, sentences: Sequence[Sentence], settings: SampleSettings, systems: SystemOutputs | None
) -> list[dict[str, str]]:
    """Return, for each of these sentences of the corpus, the candidates that the model did not write, by origin."""
    from cplcore.evaluation.hypotheses import aligned_outputs, system_names

    columns: dict[str, Sequence[str | None]] = {}
    if settings.add_reference:
        corpus.require_references()
        columns[FROM_REFERENCE] = [sentence.ref if (sentence.ref or "").strip() else None for sentence in corpus]
    files: SystemOutputs = dict(zip(system_names(settings.add_outputs), settings.add_outputs, strict=True))
    for name, outputs in (systems or files).items():
        if name in (FROM_MODEL, FROM_REFERENCE):
            raise UserError(f"--add-outputs: the name {name!r} stands for the {name}'s own candidates; rename it")
        columns[name] = aligned_outputs(name, outputs, corpus)
    corpus_rows = {id(sentence): row for row, sentence in enumerate(corpus)}
    rows = [corpus_rows[id(sentence)] for sentence in sentences]
    return [{name: text.strip() for name, texts in columns.items() if (text := texts[row]) is not None} for row in rows]


def _sample(
    generator: Generator,
    sentences: list[Sentence],
    conditions: Sequence[Condition],
    settings: SampleSettings,
    journal: Journal,
) -> list[_Samples]:
    from cplcore.decoding.generator import sample_seed

    def prompts_only(sentence: Sentence) -> _Samples:
        return {condition: (generator.prompter.prompt(sentence, condition), []) for condition in conditions}

    generator.require_same_texts(sentences)
    if not settings.decodes:
        return generator.model.ranks.map_shards(sentences, lambda shard: list(map(prompts_only, shard)))
    specs: list[TaskSpec] = []
    for sentence in sentences:
        for condition in conditions:
            seeds = [sample_seed(settings.seed, sentence, condition, number) for number in range(settings.samples)]
            specs.append((sentence, condition, (*seeds, None) if settings.greedy else tuple(seeds)))
    tasks = generator.tasks(specs)
    results = zip((task.prompt for task in tasks), generator.run(tasks, journal, "sample"), strict=True)
    return [{condition: next(results) for condition in conditions} for _ in sentences]


def _unscored_record(sentence: Sentence, context: str, samples: _Samples, outside: dict[str, str]) -> CandidateSet:
    from_model = [
        Candidate(condition=condition, text=output.text, score=0, cut_off=output.cut_off)
        for condition, (_, outputs) in samples.items()
        for output in outputs
    ]
    return CandidateSet(
        doc=sentence.doc or "",
        index=sentence.index,
        src=sentence.src,
        ref=sentence.ref or "",
        src_lang=sentence.src_lang,
        tgt_lang=sentence.tgt_lang,
        context=context,
        prompts={condition: prompt for condition, (prompt, _) in samples.items()},
        candidates=from_model + [Candidate(origin=origin, text=text, score=0) for origin, text in outside.items()],
    )


# ---- Scores ----


def _score_and_store(
    metric: Metric,
    sentences: Sequence[Sentence],
    texts: list[list[str]],
    records: Iterable[CandidateSet],
    consensus: bool,
    settings: MetricModels,
    folder: RunFolder,
) -> list[CandidateSet] | Records[CandidateSet]:
    """Score each sentence's candidate `texts`, and write its record with those scores added."""
    results = score_sentences(metric, sentences, texts, folder.journal)
    metric.release()
    settings = settings.for_ranking(folder.ranks.device.type)

    def scored() -> Iterator[CandidateSet]:
        version = metric_version(metric.name, settings.metric_settings(metric.name))
        for record, result in zip(records, results, strict=True):
            for part, scores in result["scores"].items():
                key = consensus_name(part) if consensus else part
                if scored_with := settings.metric_settings(part) | version | _consensus_pool(record, consensus):
                    record.scored_with[key] = scored_with
                for candidate, score in zip(record.candidates, scores, strict=True):
                    candidate.scores[key] = score
            yield record.ranked_by(consensus_name(metric.name) if consensus else metric.name)

    folder.remove(PAIRS_FILE)  # the pairs belong to the candidates that are being replaced
    folder.record["counts"] = {"candidates": sum((Counter(result["tallies"]) for result in results), Counter[str]())}
    return store_records(CandidateSet, scored(), folder, CANDIDATES_FILE)


def _consensus_pool(record: CandidateSet, consensus: bool) -> dict[str, str]:
    """Return the entry of `scored_with` that ties a consensus to the candidates among which it was taken."""
    return {"among": digest(_texts([record]))} if consensus else {}


def _texts(records: Iterable[CandidateSet]) -> list[list[str]]:
    return [[candidate.text for candidate in record.candidates] for record in records]


def rank_by_metric(
    records: Records[CandidateSet], choice: MetricChoice, consensus: bool, settings: MetricModels, folder: RunFolder
) -> Iterable[CandidateSet]:
    """Return the records with that metric's scores, which are computed unless stored with the same settings."""
    if records.path and records.path.is_fifo():
        raise UserError(f"{records.source}: --metric reads the candidates twice, so give a file, not a pipe")
    if isinstance(choice, str):
        required = settings.metric_settings(choice, with_defaults=False)
        required |= metric_version(choice, required)
        key = consensus_name(choice) if consensus else choice
        if all(record.has_scores(key, required | _consensus_pool(record, consensus)) for record in records):
            return (record.ranked_by(key) for record in records)
        log.info("%s lacks %s scores with these settings; computing them", records.source, key)

    rows = [Segment(r.doc or None, r.src, r.ref, direction=Direction(r.src_lang, r.tgt_lang)) for r in records]
    if not rows:
        return records
    if len({row.direction for row in rows}) == 1:  # the options may then name other languages; in a mix, none could
        settings = settings.with_defaults(rows[0].direction.languages)
        rows = [row._replace(direction=settings.direction) for row in rows]
    if isinstance(choice, str) and set(part_names(choice)) & set(COMET_WITH_CONTEXT):
        _check_document_order(records)
    sentences, texts = place_in_documents(rows), _texts(records)
    metric = load_ranking_metric(choice, settings, folder.ranks, sentences, consensus)
    if metric.needs_columns:
        raise UserError(
            f"{records.source}: {metric.name} reads the corpus's columns, which candidates lack; sample again"
        )
    if metric.needs_reference and (missing := sum(not (sentence.ref or "").strip() for sentence in sentences)):
        problem = f"{metric.name} needs references, and {missing} sentences have none"
        raise UserError(f"{records.source}: {problem}; {_NO_REFERENCE_ADVICE}")

    def require_same_candidates(path: Path) -> None:
        if (target := path / CANDIDATES_FILE).is_file() and _texts(Records(CandidateSet, target)) != texts:
            raise UserError(f"{target} holds other candidates, which these would replace; choose another --out")

    folder.claim([CANDIDATES_FILE, PAIRS_FILE], rewritten_input=records.path)
    folder.on_main(require_same_candidates)
    folder.record["settings"] |= settings.languages
    try_metric(metric, sentences[0])
    return _score_and_store(metric, sentences, texts, records, consensus, settings, folder)


def _check_document_order(records: Records[CandidateSet]) -> None:
    """The file is all there is of its documents, so d-COMET takes its context from the lines before."""
    gaps, doc, next_index = 0, "", 0
    for record in records:
        if record.doc:
            expected = next_index if record.doc == doc else 0
            if record.index < expected:
                name = f"{record.doc}#{record.index}"
                raise UserError(f"{records.source}: sentence {name} is out of order, so its context is unknown")
            gaps += record.index > expected
        doc, next_index = record.doc, record.index + 1
    if gaps:
        log.warning("%s: d-COMET's context skips rows that the file lacks, in %d places", records.source, gaps)
