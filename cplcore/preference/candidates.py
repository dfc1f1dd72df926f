"""Sampling candidates under both conditions, over the ranks and resumable."""

from collections.abc import Sequence

from cplcore.corpus.corpus import Corpus, Sentence, no_references
from cplcore.corpus.formats.segment import CONTEXT_ONLY
from cplcore.decoding.generator import Generator, Translation
from cplcore.decoding.sampler import Sampling
from cplcore.decoding.tasks import Wanted, sample_seed
from cplcore.method import Condition
from cplcore.metrics.loading import MetricChoice
from cplcore.metrics.ranking import ranking_metric, score_sentences, try_metric
from cplcore.model.model import Model
from cplcore.preference.candidate_scores import WITHOUT_REFERENCES, store_with_scores
from cplcore.preference.outside import Systems, outside_candidates
from cplcore.preference.records import CANDIDATES_FILE, PAIRS_FILE, Candidate, CandidateSet, Records
from cplcore.prompts.tokens import Prompt
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.journal import Journal
from cplcore.runtime.run_folder import RunFolder
from cplcore.settings import SampleSettings

_Drawn = dict[Condition, tuple[Prompt, list[Translation]]]


def _draw(
    generator: Generator,
    sentences: list[Sentence],
    conditions: Sequence[Condition],
    settings: SampleSettings,
    journal: Journal,
) -> list[_Drawn]:
    generator.require_same_texts(sentences)
    if not settings.decodes:
        return generator.model.ranks.map_shards(
            sentences, lambda own: [{c: (generator.prompter.prompt(s, c), []) for c in conditions} for s in own]
        )
    wanted: list[Wanted] = []
    for sentence in sentences:
        for condition in conditions:
            seeds = [sample_seed(settings.seed, sentence, condition, number) for number in range(settings.samples)]
            wanted.append((sentence, condition, (*seeds, None) if settings.greedy else tuple(seeds)))
    tasks = generator.tasks(wanted)
    results = zip((task.prompt for task in tasks), generator.run(tasks, journal, "sample"), strict=True)
    return [{condition: next(results) for condition in conditions} for _ in sentences]


def _record(sentence: Sentence, context: str, drawn: _Drawn, outside: dict[str, str]) -> CandidateSet:
    sampled = [
        Candidate(condition=condition, text=output.text, score=0, cut_off=output.cut_off)
        for condition, (_, outputs) in drawn.items()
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
        prompts={condition: prompt for condition, (prompt, _) in drawn.items()},
        candidates=sampled + [Candidate(origin=origin, text=text, score=0) for origin, text in outside.items()],
    )


def _with_reference(corpus: Corpus) -> list[Sentence]:
    if all(sentence.ref is None for sentence in corpus):
        raise UserError(f"{no_references(corpus.name)}; {WITHOUT_REFERENCES}")
    return corpus.complete_sentences()


def _with_source(corpus: Corpus) -> list[Sentence]:
    wanted = [sentence for sentence in corpus if not sentence.fields.get(CONTEXT_ONLY)]
    if not (with_source := [sentence for sentence in wanted if sentence.src.strip()]):
        raise UserError(f"{corpus.name}: no row has a source")
    if dropped := len(wanted) - len(with_source):
        log.warning("%s: dropped %d of %d rows with an empty source", corpus.name, dropped, len(corpus))
    return with_source


def sample_candidates(
    model: Model,
    whole: Corpus,
    metric: MetricChoice,
    settings: SampleSettings,
    folder: RunFolder,
    named: Systems | None = None,
) -> list[CandidateSet] | Records[CandidateSet]:
    """Return each sentence with its scored candidates, and write them to the folder."""
    settings = settings.with_defaults(model.prompting.languages)
    generator = Generator(model, settings, Sampling(settings.temperature, settings.top_k, settings.top_p))
    ranking = ranking_metric(metric, settings, model.ranks, whole, settings.consensus)
    sentences = _with_reference(whole) if ranking.needs_reference else _with_source(whole)
    outside = outside_candidates(whole, sentences, settings, named)
    conditions = model.conditions_for(whole, settings)
    folder.claim([CANDIDATES_FILE, PAIRS_FILE])
    try_metric(ranking, sentences[0])
    ranking.release()
    if settings.decodes:
        model.check_kernels()

    drawn = _draw(generator, sentences, conditions, settings, folder.journal)
    contexts = model.ranks.map_shards(sentences, lambda own: list(map(model.prompter.context, own)))
    texts = [
        [*(output.text for _, outputs in own.values() for output in outputs), *others.values()]
        for own, others in zip(drawn, outside, strict=True)
    ]
    results = score_sentences(ranking, sentences, texts, folder.journal)
    ranking.release()
    records = map(_record, sentences, contexts, drawn, outside)  # made only as they are written
    candidates = store_with_scores(records, results, ranking.name, settings.consensus, settings, folder)
    used = settings.model_dump(mode="json") | model.recorded_settings | {"metric": ranking.name}
    folder.save_record(used, **(generator.record() if settings.decodes else {}))
    return candidates
