"""Rounds of sampling from the newest adapter, selecting and training. Validation picks the one to keep."""

import math
from pathlib import Path
from typing import Any

from cplcore import legacy
from cplcore.corpus.corpus import Corpus, Data
from cplcore.method import CONDITIONS
from cplcore.metrics.loading import MetricChoice, metric_name
from cplcore.model.model import Model
from cplcore.preference.candidates import sample_candidates
from cplcore.preference.records import PAIRS_FILE
from cplcore.preference.selection import ALL_DIRECTIONS, select_pairs
from cplcore.runtime.errors import log
from cplcore.runtime.files import digest, file_digest
from cplcore.runtime.run_folder import RunFolder
from cplcore.settings import RoundSettings, SampleSettings, SelectSettings
from cplcore.training.plan import with_run_defaults
from cplcore.training.results import prompting_to_record
from cplcore.training.run import require_same_run, run_training
from cplcore.training.validation import TranslatedValidation


def run_rounds(
    model: Model,
    data: Data,
    valid_corpus: Data,
    metric: MetricChoice,
    valid_metric: MetricChoice,
    settings: RoundSettings,
    folder: RunFolder,
) -> list[dict[str, Any]]:
    """Run or resume the rounds, give the model the best adapter, and return each round's validation."""
    # So that a conflict with the model shows before any sampling.
    with_run_defaults(settings.train_settings, model)
    settings.train_settings.check_against(1, False, False, model.settings.dtype)
    corpus = model.read_corpus(data, settings)
    model.keep_window(folder.previous.get("settings", {}))
    settings = settings.with_defaults(legacy.former_round_defaults(folder.previous))
    validation = TranslatedValidation(model, valid_corpus, valid_metric, settings)
    _claim_folder(folder, model, corpus, metric, validation, settings)
    model.check_kernels()

    results: list[dict[str, Any]] = folder.record["rounds"]
    if results:  # the rounds must stay comparable, whichever conditions would be chosen now
        validation.conditions = tuple(c for c in CONDITIONS if f"{c}/{validation.name}" in results[0])
    best_round, best_adapter, best_loss = 0, model.adapter, math.inf
    for number in range(settings.rounds + 1):
        if number:
            round_folder = folder.path and folder.path / f"round-{number}"
            _train_round(model, corpus, metric, settings, settings.seed + number - 1, round_folder)
        if number == len(results):
            results.append({"round": number, **validation.measure()})
            folder.save_record()
        log.info("round %d: %s %.2f", number, validation.name, results[number][validation.name])
        loss = validation.as_loss(results[number])
        if model.adapter and (not best_adapter or loss < best_loss):  # a model without an adapter has none to keep
            best_round, best_adapter, best_loss = number, model.adapter, loss
        if settings.patience and number - best_round >= settings.patience:
            break
    if not best_round:
        log.warning("no round beat the adapter that they started from, so that one is kept")
    model.use_adapter(best_adapter)
    if folder.path:
        model.save(folder.path / "adapter")
    folder.save_record(kept_round=best_round)
    return [result | {"kept": result["round"] == best_round} for result in results[: number + 1]]


def _claim_folder(
    folder: RunFolder,
    model: Model,
    corpus: Corpus,
    metric: MetricChoice,
    validation: TranslatedValidation,
    settings: RoundSettings,
) -> None:
    """Take the folder and record the run. A finished one may get more rounds: none depends on how many follow."""
    metrics = {"metric": metric_name(metric), "valid_metric": validation.name}
    inputs = {
        "identity": model.identity,
        "data": digest([(row.doc, row.src, row.ref, row.direction, row.fields) for row in corpus]),
        "valid_corpus": validation.fingerprint,
        "weights": model.open_weights().full_hash,
        "add_outputs": digest(list(map(file_digest, settings.add_outputs))),
    }
    if termbase := settings.termbase or model.prompting.termbase:
        inputs["termbase"] = file_digest(termbase)
    run = {"settings": settings.model_dump(mode="json") | model.recorded_settings | metrics, "inputs": inputs}
    names = ["adapter", *(f"round-{number}" for number in range(1, settings.rounds + 1))]
    folder.claim(names)
    results = []
    if folder.previous and folder.on_main(lambda path: any(path.glob(f"round-*/sample/{PAIRS_FILE}"))):
        require_same_run(folder, run, may_differ={"rounds", "patience", "add_outputs"})
        results = folder.previous.get("rounds", [])
    files = sorted({*names, *folder.previous.get("files", ())})
    folder.record["chooses_defaults"] = "preset" not in settings.model_fields_set
    folder.save_record(**run, files=files, rounds=results)


def _train_round(
    model: Model, corpus: Corpus, metric: MetricChoice, settings: RoundSettings, seed: int, out: Path | None
) -> None:
    pairs: Data
    if out and model.ranks.on_main((out / "sample" / PAIRS_FILE).is_file):
        pairs = out / "sample" / PAIRS_FILE
    else:
        with RunFolder(out and out / "sample", "sample", model.ranks) as folder:
            sentences = model.read_corpus(corpus, settings)  # the last round's adapter may have recorded languages
            candidates = sample_candidates(model, sentences, metric, settings.part(SampleSettings, seed=seed), folder)
            pairs = select_pairs(candidates, settings.part(SelectSettings, **ALL_DIRECTIONS), folder)
    # A pairs file does not say how its prompts were made, and may have lost a direction.
    directions = {sentence.direction for sentence in corpus if all(sentence.direction)}
    model.recorded_prompting = prompting_to_record(model, directions, wrote_prompts=True)
    with RunFolder(out and out / "train", "train", model.ranks) as folder:
        run_training(model, [pairs], settings.train_settings.model_copy(update={"seed": seed}), folder)
