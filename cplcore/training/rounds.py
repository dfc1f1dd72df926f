"""Rounds of sampling from the newest adapter, selecting and training. Validation picks the one to keep."""

import math
from pathlib import Path
from typing import Any

from cplcore.corpus.corpus import Corpus, Data
from cplcore.metrics.loading import MetricChoice, metric_name
from cplcore.model.model import Model
from cplcore.preference.candidates import sample
from cplcore.preference.records import PAIRS_FILE
from cplcore.preference.selecting import ALL_DIRECTIONS, select
from cplcore.preference.settings import DEFAULT_RANKING, SampleSettings, SelectSettings
from cplcore.prompts.settings import CONDITIONS, RECORDED_PROMPTING
from cplcore.runtime.errors import log
from cplcore.runtime.files import digest
from cplcore.runtime.ledger import file_digest
from cplcore.runtime.out_folder import Out, OutFolder
from cplcore.training.loop import train
from cplcore.training.plan import with_run_defaults
from cplcore.training.resuming import require_same_run
from cplcore.training.settings import RoundSettings, TrainSettings, TranslatingSettings
from cplcore.training.trained_weights import languages_before, languages_to_record
from cplcore.training.translated_validation import TranslatedValidation


def _as_begun(settings: RoundSettings, model: Model, folder: OutFolder) -> RoundSettings:
    """A run that began on the paper's values and in float32, as all did in earlier releases, goes on so."""
    earlier = folder.earlier.get("settings", {})
    model.keep_window(earlier)
    if earlier and not folder.earlier.get("chooses_defaults"):
        settings = settings.with_defaults({"preset": "paper"})
    if earlier.get("comet_dtype") == "float32":
        settings = settings.with_defaults({"comet_dtype": "float32"})
    folder.recorded["chooses_defaults"] = "preset" not in settings.model_fields_set
    return settings


def _claim(folder: OutFolder, run: dict[str, Any], rounds: int) -> None:
    """A finished run may be given more rounds, since no round depends on how many follow."""
    folder.claim(names := ["adapter", *(f"round-{number}" for number in range(1, rounds + 1))])
    if folder.path and folder.earlier and folder.on_main(lambda path: any(path.glob(f"round-*/sample/{PAIRS_FILE}"))):
        require_same_run(folder, run, folder.earlier, free={"rounds", "patience", "add_outputs"})
    else:
        folder.earlier.pop("rounds", None)
    folder.record(
        **run, files=sorted({*names, *folder.earlier.get("files", ())}), rounds=folder.earlier.get("rounds", [])
    )


def _train_round(
    model: Model, corpus: Corpus, metric: MetricChoice, settings: RoundSettings, seed: int, out: Path | None
) -> None:
    sampled = out and out / "sample"
    if sampled and model.ranks.on_main((sampled / PAIRS_FILE).is_file):
        pairs: Data = sampled / PAIRS_FILE
    else:
        with OutFolder.of(sampled, "sample", model.ranks) as folder:
            candidates = sample(
                model, corpus, metric=metric, out=folder, **settings.given(SampleSettings) | {"seed": seed}
            )
            pairs = select(candidates, out=folder, **settings.given(SelectSettings) | ALL_DIRECTIONS)
    # A pairs file does not say how its prompts were made, and may have lost a direction.
    directions = {sentence.direction for sentence in corpus if all(sentence.direction)}
    prompting = model.prompting.model_dump(mode="json", include=RECORDED_PROMPTING)
    model.recorded_prompting = prompting | languages_to_record(directions, languages_before(model, wrote_prompts=True))
    options: dict[str, Any] = settings.of_training | {"seed": seed}
    train(model, pairs, out=out and out / "train", **options)


def train_rounds(
    model: Model,
    corpus: Data,
    valid_corpus: Data,
    *,
    metric: MetricChoice = DEFAULT_RANKING,
    valid_metric: MetricChoice = "chrf",
    out: Out = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """`sample`, `select` and `train` with their options, `rounds` times. The model then has the best adapter.

    Returns each round's validation, from round 0, which is the model as it came.
    """
    settings = RoundSettings.checked(options)
    with_run_defaults(TrainSettings.checked(settings.of_training), model)  # so that a conflict shows before sampling
    sentences = model.corpus_of(corpus, options)
    with OutFolder.of(out, "rounds", model.ranks) as folder:
        settings = _as_begun(settings, model, folder)
        validation = TranslatedValidation(model, valid_corpus, valid_metric, settings.part(TranslatingSettings))
        texts = digest([(own.doc, own.src, own.ref, own.direction, own.fields) for own in sentences])
        metrics = {"metric": metric_name(metric), "valid_metric": validation.name}
        inputs = {"identity": model.identity, "data": texts, "valid_corpus": validation.fingerprint}
        inputs["weights"] = model.loaded.weights.contents
        inputs["add_outputs"] = digest(list(map(file_digest, settings.add_outputs)))
        _claim(
            folder,
            {"settings": settings.model_dump(mode="json") | model.described | metrics, "inputs": inputs},
            settings.rounds,
        )
        model.loaded.check_kernels()

        results: list[dict[str, Any]] = folder.recorded["rounds"]
        if results:  # an earlier release gave every encoder-decoder context, and the rounds must stay comparable
            validation.conditions = tuple(own for own in CONDITIONS if f"{own}/{validation.name}" in results[0])
        kept, best, least = 0, model.adapter, math.inf
        for number in range(settings.rounds + 1):
            if number:
                own_folder = folder.path and folder.path / f"round-{number}"
                _train_round(model, sentences, metric, settings, settings.seed + number - 1, own_folder)
            if number == len(results):
                results.append({"round": number, **validation.figures()})
                folder.record({})
            log.info("round %d: %s %.2f", number, validation.name, results[number][validation.name])
            # A model that came without an adapter has none to keep.
            if model.adapter and (not best or validation.cost(results[number]) < least):
                kept, best, least = number, model.adapter, validation.cost(results[number])
            if settings.patience and number - kept >= settings.patience:
                break
        if not kept:
            log.warning("no round beat the adapter that they started from, so that one is kept")
        model.use_adapter(best)
        if folder.path:
            model.save(folder.path / "adapter")
        folder.record({}, kept_round=kept)
        return [own | {"kept": own["round"] == kept} for own in results[: number + 1]]
