"""Sampling candidates under both conditions, over the ranks and resumable."""

from collections.abc import Iterator, Sequence
from typing import Any

from cplcore.corpus.corpus import Corpus, Data, Sentence
from cplcore.corpus.reading import as_corpus
from cplcore.decoding.generator import Generator
from cplcore.decoding.sampler import Sampling
from cplcore.decoding.tasks import Wanted, sample_seed
from cplcore.evaluation.metrics.loading import MetricChoice, load_metric
from cplcore.evaluation.settings import MetricSettings
from cplcore.model.model import Model
from cplcore.preference.candidate_scores import score_sentences, store_with_scores, try_metric
from cplcore.preference.records import CANDIDATES_FILE, PAIRS_FILE, Candidate, CandidateSet, Records
from cplcore.preference.settings import DEFAULT_RANKING, SampleSettings
from cplcore.prompts.settings import Condition
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.journal import Journal
from cplcore.runtime.out_folder import Out, OutFolder


def _draw(
    generator: Generator,
    sentences: list[Sentence],
    conditions: Sequence[Condition],
    settings: SampleSettings,
    journal: Journal,
) -> tuple[list[list[str]], Iterator[CandidateSet]]:
    """Each sentence's candidates as texts, and as records that are made only when they are written."""
    generator.require_same_texts(sentences)
    wanted: list[Wanted] = []
    for sentence in sentences:
        for condition in conditions:
            seeds = [sample_seed(settings.seed, sentence, condition, number) for number in range(settings.samples)]
            wanted.append((sentence, condition, (*seeds, None) if settings.greedy else tuple(seeds)))
    tasks = generator.tasks(wanted)
    contexts = generator.model.ranks.share_out(sentences, lambda own: list(map(generator.prompter.context, own)))
    results = zip(tasks, generator.run(tasks, journal, "sample"), strict=True)
    sampled = [{condition: next(results) for condition in conditions} for _ in sentences]
    records = (
        CandidateSet(
            doc=sentence.doc or "",
            index=sentence.index,
            src=sentence.src,
            ref=sentence.ref or "",
            src_lang=sentence.src_lang,
            tgt_lang=sentence.tgt_lang,
            context=context,
            prompts={condition: task.prompt for condition, (task, _) in own.items()},
            candidates=[
                Candidate(condition=condition, text=output.text, score=0, cut_off=output.cut_off)
                for condition, (_, outputs) in own.items()
                for output in outputs
            ],
        )
        for sentence, context, own in zip(sentences, contexts, sampled, strict=True)
    )
    return [[output.text for _, outputs in own.values() for output in outputs] for own in sampled], records


def _with_source(corpus: Corpus) -> list[Sentence]:
    if not (with_source := [sentence for sentence in corpus if sentence.src.strip()]):
        raise UserError(f"{corpus.name}: no row has a source")
    if dropped := len(corpus) - len(with_source):
        log.warning("%s: dropped %d of %d rows with an empty source", corpus.name, dropped, len(corpus))
    return with_source


def sample(
    model: Model, corpus: Data, *, metric: MetricChoice = DEFAULT_RANKING, out: Out = None, **options: Any
) -> list[CandidateSet] | Records[CandidateSet]:
    """Each sentence with its candidates, scored by a metric: a name, or a function as for `score`.

    With `out`, they are written to that folder, and a call that was stopped resumes.
    """
    settings = SampleSettings.checked(options).with_defaults(model.prompting.languages)
    generator = Generator(model, settings, Sampling(settings.temperature, settings.top_k, settings.top_p))
    with OutFolder.of(out, "sample", model.ranks) as folder:
        whole = as_corpus(corpus, settings.languages)
        ranking = load_metric(metric, settings.part(MetricSettings), model.ranks, whole, to_rank=True)
        sentences = whole.complete_sentences() if ranking.needs_reference else _with_source(whole)
        conditions = model.prompter.conditions_for(whole, settings)
        folder.claim([CANDIDATES_FILE, PAIRS_FILE])
        try_metric(ranking, sentences[0])
        ranking.release()
        model.loaded.check_kernels()

        texts, records = _draw(generator, sentences, conditions, settings, folder.journal)
        results = score_sentences(ranking, sentences, texts, folder.journal)
        ranking.release()
        candidates = store_with_scores(records, results, ranking.name, settings, folder)
        used = settings.model_dump(mode="json") | model.described | {"metric": ranking.name}
        folder.record(used, **generator.record())
        return candidates
