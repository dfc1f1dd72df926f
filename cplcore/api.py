"""The Python interface. Each function validates its keywords, and then calls what the matching command calls.

The work is imported inside the functions, so that scoring files and selecting pairs do not wait for PyTorch.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cplcore.method import CONDITIONS, Condition, PairLoss
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import StrPath
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks, open_ranks
from cplcore.runtime.run_folder import RunFolder
from cplcore.settings import (
    DEFAULT_METRICS,
    DEFAULT_RANKING,
    CorpusFiles,
    EvaluateSettings,
    ExportSettings,
    KernelSettings,
    Languages,
    ModelSettings,
    RoundSettings,
    SampleSettings,
    ScoreSettings,
    SelectSettings,
    TrainAndTranslateSettings,
    TranslateSettings,
    TranslatorSettings,
)

if TYPE_CHECKING:
    from cplcore.corpus.corpus import Corpus, Data
    from cplcore.evaluation.report import Report
    from cplcore.metrics.loading import MetricChoice
    from cplcore.model.model import Model
    from cplcore.preference.records import CandidateSet, Pair, Records


def join_ranks(device: str = "auto", *, sharded: bool = False) -> AbstractContextManager[Ranks]:
    """Return, for a `with` block, this process's place among those that torchrun started, or else as the only one.

    `sharded` is for full fine-tuning, which needs a process group even in a process that is alone.
    """
    return open_ranks(KernelSettings.checked({"device": device}).device, sharded)


def _open_folder(out: StrPath | None, command: str, ranks: Ranks) -> RunFolder:
    if out is not None:
        ranks.require_joined()
    return RunFolder(out, command, ranks)


def read_corpus(data: StrPath | Iterable[Any], *more: StrPath | Iterable[Any], **options: Any) -> Corpus:
    """Read a file in any format; or dicts with `src`, `ref` and `doc`; or the sentences of one document.

    `options` are `ref`, `docs`, `src_lang`, `tgt_lang`, `columns`, `quoted`, `encoding` and `both_directions`. Several
    corpora are read as one mix. Where they need different options, read each first, and give the results.
    """
    from cplcore.corpus.reading import read_mix, read_source

    files = CorpusFiles.checked(options)
    return read_mix([data, *more], files) if more else read_source(data, files)


def train(
    model: Model,
    data: Data,
    *more_data: Data,
    valid_data: Data | None = None,
    valid_corpus: Data | None = None,
    valid_metric: MetricChoice | None = None,
    loss: str | PairLoss = "cpo",
    metric: MetricChoice | None = None,
    out: StrPath | None = None,
    **options: Any,
) -> list[dict[str, float]]:
    """Train the model's adapter further, or a new one, which the model then has. Return each step's metrics.

    The `objective` says what the data is: texts for "lm", corpora for "sft", pairs or post-edits for "cpo" and
    "cpl", and corpora for "grpo", whose reward is `metric`. With `out`, the result and checkpoints are written to that
    folder, and a call that was stopped resumes.
    """
    from cplcore.metrics.loading import metric_name
    from cplcore.training.run import run_training

    custom_loss = loss if callable(loss) else None
    if not custom_loss:
        options["loss"] = loss
    if metric:
        options["metric"] = metric_name(metric)
    if valid_metric:
        options["valid_metric"] = metric_name(valid_metric)
    settings = TrainAndTranslateSettings.checked(options)
    sources = data, *more_data
    settings.check_against(len(sources), valid_data is not None, valid_corpus is not None, model.settings.dtype)
    with _open_folder(out, "train", model.ranks) as folder:
        return run_training(
            model, sources, settings, folder, valid_data, valid_corpus, valid_metric, custom_loss, metric
        )


def sample(
    model: Model, corpus: Data, *, metric: MetricChoice = DEFAULT_RANKING, out: StrPath | None = None, **options: Any
) -> list[CandidateSet] | Records[CandidateSet]:
    """Return each sentence with its candidates, scored by a metric: a name, or a function as for `score`.

    `add_outputs` is files, or a dict from a system's name to its file or texts. With `out`, the candidates are
    written to that folder, and a call that was stopped resumes.
    """
    from cplcore.preference.candidates import sample_candidates

    systems = options["add_outputs"] if isinstance(options.get("add_outputs"), Mapping) else None
    if systems is not None:
        options["add_outputs"] = list(systems)
    settings = SampleSettings.checked(options)
    with _open_folder(out, "sample", model.ranks) as folder:
        return sample_candidates(model, model.read_corpus(corpus, settings), metric, settings, folder, systems)


def select(
    candidates: StrPath | Iterable[Any],
    *,
    metric: MetricChoice | None = None,
    consensus: bool = False,
    ranks: Ranks | None = None,
    out: StrPath | None = None,
    **options: Any,
) -> list[Pair] | Records[Pair]:
    """Return the pairs from what `sample` gave, or from a candidates file. Without `metric`, their stored scores count.

    With `consensus`, the metric scores each candidate against the others.
    """
    from cplcore.preference.selection import select_pairs

    settings = SelectSettings.checked(options)
    with _open_folder(out, "sample", ranks or Ranks()) as folder:
        return select_pairs(candidates, settings, folder, metric, consensus)


def train_rounds(
    model: Model,
    corpus: Data,
    valid_corpus: Data,
    *,
    metric: MetricChoice = DEFAULT_RANKING,
    valid_metric: MetricChoice = "chrf",
    out: StrPath | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Run `sample`, `select` and `train` with their options, `rounds` times. The model then has the best adapter.

    Return each round's validation, from round 0, which is the model as it came.
    """
    from cplcore.training.rounds import run_rounds

    settings = RoundSettings.checked(options)
    with _open_folder(out, "rounds", model.ranks) as folder:
        return run_rounds(model, corpus, valid_corpus, metric, valid_metric, settings, folder)


def translate(model: Model, corpus: Data, *, out: StrPath | None = None, **options: Any) -> list[str]:
    """Return a translation of each sentence, in context where there are documents unless `condition` is "sent".

    With `out`, they are also written to that file, and a call that was stopped resumes. Any other text that
    the file held is kept beside it.
    """
    from cplcore.translation import translate_corpus, translate_to_file

    settings = TranslateSettings.checked(options)
    if isinstance(corpus, str) and " " in corpus.strip() and not os.path.exists(corpus):
        raise UserError(f"there is no file {corpus[:60]!r}; to translate a text, pass a list of sentences")
    sentences = model.read_corpus(corpus, settings)
    if out is None:
        return translate_corpus(model, sentences, settings, Journal(None, model.ranks))
    model.ranks.require_joined()
    return translate_to_file(model, sentences, settings, Path(out))


def evaluate(
    model: Model,
    corpus: Data | None,
    *,
    metrics: MetricChoice | Sequence[MetricChoice] = DEFAULT_METRICS,
    out: StrPath | None = None,
    **options: Any,
) -> Report:
    """Translate under both conditions and score. The corpus may be None where there are `contrastive` sets."""
    from cplcore.evaluation.evaluate import evaluate_model

    settings = EvaluateSettings.checked(options)
    with _open_folder(out, "eval", model.ranks) as folder:
        return evaluate_model(model, corpus, _metric_list(metrics), settings, folder)


def score(
    translations: StrPath | Iterable[str] | Mapping[str, StrPath | Iterable[str]],
    corpus: Data | None,
    *,
    metrics: MetricChoice | Sequence[MetricChoice] = DEFAULT_METRICS,
    baseline: str | None = None,
    ranks: Ranks | None = None,
    out: StrPath | None = None,
    **options: Any,
) -> Report:
    """Score a list of translations, a file of them or an evaluation's folder, or several of these by name.

    `baseline` names the one that the others are compared with, by default the first. Folders alone need no corpus:
    with None, their stored scores are compared.
    A metric is a name, or a function from sources, outputs and references to a score for each output.
    """
    from cplcore.evaluation.scoring import score_systems

    settings = ScoreSettings.checked(options)
    systems = translations if isinstance(translations, Mapping) and translations else {"output": translations}
    given_metrics = None if metrics is DEFAULT_METRICS else _metric_list(metrics)
    with _open_folder(out, "eval", ranks or Ranks()) as folder:
        return score_systems(systems, corpus, given_metrics, baseline, settings, folder)


def _metric_list(metrics: MetricChoice | Sequence[MetricChoice]) -> Sequence[MetricChoice]:
    if isinstance(metrics, str):
        return metrics.split(",")
    return [metrics] if callable(metrics) else metrics


def export(model: Model, out: StrPath, **options: Any) -> None:
    """Write the model with its adapter merged, as a checkpoint that transformers loads. Every rank must call this.

    The one option is `dtype`. `out` is a new folder, an empty one, or an earlier export.
    """
    from cplcore.model.export import export_model

    settings = ExportSettings.checked(options)
    model.ranks.require_joined()
    model.ranks.on_main(lambda: export_model(model, Path(out), settings.dtype))


def build_prompt(
    model: Model,
    sentence: str,
    context: Sequence[str] | None = None,
    *,
    translations: Sequence[str] = (),
    following: Sequence[str] = (),
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    fields: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Return the chat messages with which `translate` would ask for this sentence. No weights are read.

    `context` is the document's earlier sentences, from its first on; None asks for the sentence alone. `translations`
    of those and the `following` sentences count for a model that was trained with them. `fields` fill a prompt file's.
    """
    from cplcore.corpus.corpus import Fields, Segment, place_in_documents
    from cplcore.prompts.tokens import as_messages

    if any(isinstance(texts, str) for texts in (context, translations, following)):
        raise TypeError("context, translations and following are lists of sentences, not strings")
    if not model.config.follows_instructions:
        raise UserError("an encoder-decoder takes no chat messages; the README.md of its export shows what it reads")
    earlier = list(context or ())
    if len(translations) != len(earlier) and (translations or model.prompting.target_before):
        raise UserError(f"give a translation for each of the {len(earlier)} sentences of the context")
    direction = Languages.checked({"src_lang": src_lang, "tgt_lang": tgt_lang}).direction
    document = [
        *(Segment("1", src, translations[index] if translations else None) for index, src in enumerate(earlier)),
        Segment("1", sentence, None, direction=direction, fields=Fields("`fields`", (fields or {}).items())),
        *(Segment("1", src, None) for src in following),
    ]
    placed = place_in_documents(document)[len(earlier)]
    return as_messages(model.prompter.prompt(placed, "sent" if context is None else "ctx"))


class Translator:
    """A model that translates single documents, with no progress bar.

    `options` are the model, prompt and length options of `cpl translate`, such as `src_lang` and `dtype`, and
    `beams`. Languages and prompts default to the ones that the adapter was trained with.
    """

    def __init__(self, model: StrPath, adapter: StrPath | None = None, **options: Any) -> None:
        from cplcore.decoding.generator import Generator
        from cplcore.model.model import Model

        settings = TranslatorSettings.checked(options | {"model": os.fspath(model)})
        self._model = Model(settings.part(ModelSettings), adapter)
        self._settings = settings.part(TranslateSettings)
        if not self._model.prompting.prompt_file:
            self._model.prompter.direction()  # so that missing languages show now
        self._model.check_kernels()
        self._generator = Generator(self._model, self._settings, beams=settings.beams)
        self._prepared: ExitStack | None = None

    def translate(
        self, sentences: Iterable[str], *, condition: Condition | None = None, split_sentences: bool = False
    ) -> list[str]:
        """Translate one document's sentences, or with `split_sentences` its pieces of prose.

        Without a `condition`, they are translated in context if the model can use it.
        """
        return self.translate_documents([sentences], condition=condition, split_sentences=split_sentences)[0]

    def translate_documents(
        self, documents: Iterable[Iterable[str]], *, condition: Condition | None = None, split_sentences: bool = False
    ) -> list[list[str]]:
        """Do as `translate` does, for many documents in shared batches."""
        from cplcore.corpus.corpus import Corpus, Segment, place_in_documents
        from cplcore.decoding.engine import prepacked_weights
        from cplcore.translation import translate_corpus

        given, model = list(documents), self._model
        if any(isinstance(document, str) for document in given):
            raise TypeError("a document is a list of sentences, not one string")
        condition = condition or ("ctx" if model.reads_context and model.prompter.wording.ctx else "sent")
        if condition not in CONDITIONS:
            raise ValueError(f"condition must be 'sent' or 'ctx', not {condition!r}")
        documents = list(map(list, given))
        segments = (Segment(str(number), src, None) for number, document in enumerate(documents) for src in document)
        corpus = Corpus(place_in_documents(segments), CorpusFiles())
        settings = self._settings.model_copy(update={"condition": condition, "split_sentences": split_sentences})
        if not self._prepared:  # once for all calls, since nothing else can change this model
            network, self._prepared = model.inference_network(), ExitStack()
            self._prepared.enter_context(prepacked_weights(network))
        texts = iter(
            translate_corpus(model, corpus, settings, Journal(None, model.ranks, shown=False), self._generator)
        )
        return [[next(texts) for _ in document] for document in documents]
