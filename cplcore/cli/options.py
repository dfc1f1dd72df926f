"""Each command's options: the settings that it takes, and its files. Flags, --config and recipes all fill these."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from cplcore.defaults import SPLIT_OPTIONS
from cplcore.metrics import part_names
from cplcore.runtime.errors import UserError, flag
from cplcore.settings import (
    DEFAULT_METRICS,
    DEFAULT_RANKING,
    CorpusFiles,
    Count,
    EvaluateSettings,
    ExportSettings,
    Factor,
    File,
    Files,
    ModelFiles,
    ModelSettings,
    Names,
    RoundSettings,
    SampleSettings,
    ScratchSettings,
    SelectSettings,
    Settings,
    SeveralCorpora,
    Texts,
    TrainAndTranslateSettings,
    TranslateSettings,
    option,
)


class _HeldOutFiles(SeveralCorpora):
    """Validation"""

    valid_corpus: File | None = option(None, "a held-out corpus to translate, and score by --valid-metric")
    valid_ref: File | None = option(None, "as --ref, for the held-out corpus")
    valid_docs: File | None = option(None, "as --docs, for the held-out corpus")

    def held_out(self, path: Path, is_corpus: bool = True) -> CorpusFiles:
        files = self.corpora()[0] if len(self.directions) == 1 else self
        ref, docs = (self.valid_ref, self.valid_docs) if is_corpus else (None, None)
        return files.part(CorpusFiles, data=path, ref=ref, docs=docs)


class TrainOptions(TrainAndTranslateSettings, ModelSettings, _HeldOutFiles):
    """Train on text (lm), a corpus (sft), pairs or post-edits (cpo, cpl), or a reward (grpo). A stopped run resumes."""

    data: Files = option(..., "text for lm, corpora for sft and grpo, else pairs or post-edits", min_length=1)  # type: ignore[assignment]
    out: File = option(..., "folder for the adapter, metrics and checkpoints")
    valid_data: File | None = option(None, "held-out data of the same kind as --data, for the loss")
    dry_run: bool = option(False, "only print the steps, tokens and memory that the run would take")
    gpu_memory: Factor | None = option(None, "with --dry-run: say whether the run fits a GPU of this many GB", gt=0)

    recorded_as_list = "data"

    def _check(self) -> None:
        self.require("model")
        if self.gpu_memory and (not self.dry_run or self.device == "cpu"):
            raise UserError(
                "--gpu-memory goes with --dry-run, and not with --device cpu; a run measures its GPU itself"
            )
        self.check_against(len(self.corpora()), bool(self.valid_data), bool(self.valid_corpus), self.dtype)
        validates_on_corpus = self.valid_corpus or (self.valid_data and self.objective == "sft")
        if (self.valid_ref or self.valid_docs) and not validates_on_corpus:
            raise UserError(
                "--valid-ref and --valid-docs go with --valid-data and --objective sft, or with --valid-corpus"
            )
        if (self.ref or self.docs) and self.objective not in ("sft", "grpo"):
            raise UserError("--ref and --docs go with --objective sft or grpo")
        if self.objective == "lm" and (self.directions or self.both_directions):
            raise UserError("--objective lm learns plain text, which has no direction")


class SampleOptions(SampleSettings, SelectSettings, ModelSettings, SeveralCorpora):
    """Sample translations under both conditions, score them and select preference pairs."""

    out: File = option(..., "folder for candidates.jsonl and pairs.jsonl")
    metric: str = option(DEFAULT_RANKING, "what ranks the candidates: a metric, or your own as MODULE:FUNCTION")
    candidates: File | None = option(None, "select again from this file, by its own scores unless --metric is given")

    def _check(self) -> None:
        if not self.candidates:
            self.require("model", "data")
        elif self.model or self.adapter or self.data:
            raise UserError("--candidates selects again from a file; leave out --model, --adapter and --data")
        elif self.add_reference or self.add_outputs:
            raise UserError("--candidates selects among those in its file; leave out --add-reference and --add-outputs")


class RoundsOptions(RoundSettings, ModelSettings, _HeldOutFiles):
    """Sample from the newest adapter, select and train, several times, and keep the round that validates best."""

    out: File = option(..., "folder for each round, and for the adapter that is kept")
    metric: str = option(DEFAULT_RANKING, "what ranks the candidates: a metric, or your own as MODULE:FUNCTION")
    valid_metric: str = option("chrf", "what picks the round to keep")

    def _check(self) -> None:
        self.require("model", "data", "valid_corpus")


class EvalOptions(EvaluateSettings, ModelSettings, SeveralCorpora):
    """Score a model's translations under both conditions, or any systems' output files, and write a report."""

    out: File = option(..., "folder for the translations, scores.json and report.html")
    hyp: Files = option([], "compare these systems, with no model: their output files, or folders that eval wrote")
    baseline: File | None = option(None, "the file or folder that --hyp is compared with (default: its first)")
    ref: Files = option([], "reference translations, one a line; with one --data, BLEU and chrF use every file")
    metrics: Names = option(list(DEFAULT_METRICS), "metrics, separated by commas", min_length=1)

    recorded_as_list = "ref"

    @property
    def further_references(self) -> list[Path]:
        return self.ref[1:] if max(len(self.data), len(self.directions)) < 2 else []

    def _columns(self) -> dict[str, list[Any]]:
        return super()._columns() | ({"ref": self.ref[:1]} if self.further_references else {})

    def _check(self) -> None:
        if (len(self.corpora()) > 1 or self.both_directions) and (self.further_references or not self.data):
            raise UserError("a mix of corpora or directions needs --data, and one reference for each")
        if self.hyp:
            if self.model or self.adapter or self.rerank or self.cxmi or self.contrastive:
                raise UserError("--hyp scores files; leave out --model, --adapter, --rerank, --cxmi and --contrastive")
            if self.mbr or self.beams > 1:
                decoding = "--mbr" if self.mbr else "--beams"
                raise UserError(f"--hyp scores files, and {decoding} decodes with a model; leave out one of them")
            if (self.docs or self.directions) and not (self.ref or self.data) and all(map(Path.is_dir, self.hyp)):
                raise UserError(f"--hyp needs --ref, or a corpus with references as --data, to score {self.hyp[0]}")
        elif self.baseline:
            raise UserError(
                "--baseline goes with --hyp; to compare two models, evaluate each and give --hyp both folders"
            )
        elif not self.model:
            raise UserError("--model or --hyp is required")
        elif not self.contrastive or self.ref or self.docs or self.rerank or self.cxmi:
            self.require("data")


class TranslateOptions(TranslateSettings, ModelSettings, CorpusFiles):
    """Translate documents, one segment a line, with blank lines between documents."""

    data: File = option(..., "the text to translate")
    out: File = option(..., "file for the translations")

    def _check(self) -> None:
        self.require("model")


class CorpusOptions(SeveralCorpora):
    """Print a corpus as it was read, or split it by whole documents."""

    data: Texts = option(..., "the corpus, or its source side: a file or an http(s) URL", min_length=1)  # type: ignore[assignment]
    stats: bool = option(False, "print statistics as JSON, in place of the corpus")
    out: File | None = option(None, "folder for the split: sft.jsonl, preference.jsonl and test.jsonl")
    sft_sentences: Count = option(20_000, "sentences in the SFT split; a small corpus is split in proportion", ge=0)
    preference_docs: Count = option(150, "documents in the preference split", ge=0)
    test_docs: Count = option(150, "documents in the test split", ge=0)
    validation_docs: Count = option(0, "documents after those, for validation.jsonl", ge=0)

    @property
    def split_sizes(self) -> dict[str, int]:
        """The sizes that the user gave, by the split's name."""
        given = {split: getattr(self, name) for split, name in SPLIT_OPTIONS.items() if name in self.model_fields_set}
        return {split: size for split, size in given.items() if size or split != "validation"}

    def _check(self) -> None:
        if not self.out and self.model_fields_set & set(SPLIT_OPTIONS.values()):
            raise UserError("--out is required for a split")


class InitOptions(ScratchSettings, SeveralCorpora):
    """Train a vocabulary on a corpus, and write an untrained encoder-decoder, to be trained from scratch."""

    out: File = option(..., "folder for the model")

    def _check(self) -> None:
        self.require("data")


class ExportOptions(ExportSettings, ModelFiles):
    """Merge an adapter into its model, and write a checkpoint that transformers loads."""

    out: File = option(..., "folder for the merged model")

    def _check(self) -> None:
        self.require("model")


class RunOptions(Settings):
    """Take a recipe through all its stages and write the report. Finished stages are skipped."""

    recipe: str = option(..., "a TOML file, or a shipped recipe's name: quickstart, cpl-paper, context-study, ...")
    out: File = option(..., "folder for every stage's output and log, and the report")
    set: list[str] = option(
        [], "change the recipe: KEY=VALUE in [common], STAGE.KEY=VALUE, files.NAME=PATH, each.AXIS=A,B"
    )
    only: Names = option([], "run just these stages, and those that they need")
    ranks: int | None = option(None, "processes for each stage (default: one a GPU, or one)", ge=1, le=2**10)
    dry_run: bool = option(False, "print the plan and check files, models and extras, but run nothing")


class Subcommand(NamedTuple):
    options: type[Settings]
    main_options: str  # those that most runs need, which head its --help
    positional: str | None = None  # the one that is given without a flag


SUBCOMMANDS = {
    "train": Subcommand(TrainOptions, "objective model adapter data src_lang tgt_lang out"),
    "sample": Subcommand(SampleOptions, "model adapter data metric out"),
    "rounds": Subcommand(RoundsOptions, "model adapter data valid_corpus rounds metric out"),
    "eval": Subcommand(EvalOptions, "model adapter hyp data metrics out"),
    "translate": Subcommand(TranslateOptions, "model adapter data src_lang tgt_lang out"),
    "corpus": Subcommand(CorpusOptions, "data ref src_lang tgt_lang out", positional="data"),
    "init": Subcommand(InitOptions, "architecture data src_lang tgt_lang vocab_size out"),
    "export": Subcommand(ExportOptions, "model adapter out"),
    "run": Subcommand(RunOptions, "recipe out", positional="recipe"),
}


def input_files(options: Settings) -> dict[Path, str]:
    """Return the local files and folders that the options name, each with its flag."""
    files = {}
    for name, given in options:
        values = given if isinstance(given, list) else [given]
        if name.endswith(("metric", "metrics")):
            values = [part for value in values if isinstance(value, str) for part in part_names(value)]
        for value in values:
            if isinstance(value, str) and name.endswith(("metric", "metrics", "metric_models")):
                value = value.partition("=")[2] or value.rpartition(":")[0]  # as in NAME=MODEL, or FILE:FUNCTION
            elif name == "out" or not (isinstance(value, Path) or name in ("data", "model", "adapter", "recipe")):
                continue
            if value and os.path.exists(value):
                files[Path(value)] = flag(name)
    return files
