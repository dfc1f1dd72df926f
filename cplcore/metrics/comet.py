"""COMET, d-COMET, their mean, COMETKiwi and XCOMET, on the checkpoints of unbabel-comet."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cplcore.corpus.corpus import Segment, Sentence
from cplcore.corpus.languages import language_code
from cplcore.metrics import COMET_WITH_CONTEXT, metric_model_key
from cplcore.metrics.base import RatioMetric, ScoresByName, Statistics
from cplcore.metrics.pretrained import (
    TOKENIZER_FILES,
    files_digest,
    files_in,
    length_batches,
    model_folder,
    naming_load_errors,
    naming_memory_errors,
    padded_batches,
    shared_model,
)
from cplcore.runtime.cache import cached, make_room
from cplcore.runtime.devices import free_memory
from cplcore.runtime.errors import UserError, log, missing_extra, require_extra
from cplcore.runtime.progress import stopwatch
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.text import refuse_lfs_pointers
from cplcore.settings import Direction, MetricSettings

_HPARAMS, _WEIGHTS = "hparams.yaml", "checkpoints/model.ckpt"
_REGRESSION = "regression_metric", "referenceless_regression_metric"
_UNIFIED = "unified_metric", "xcomet_metric"  # these concatenate their inputs
_CONTEXT_SENTENCES = {"paper": 2, "released": 5}
_OUTPUTS_AT_ONCE, _ESTIMATOR_ROWS = 2048, 1024
_CACHED_EMBEDDINGS = 32768  # a test set's sources and references are embedded once for all systems

# ---- Finding and loading a checkpoint ----


@contextmanager
def quietly() -> Iterator[None]:
    """Silence COMET, which sets up the root logger at import, and Lightning, which has advice for every checkpoint."""
    root, disabled = logging.getLogger(), logging.root.manager.disable
    handlers, level = root.handlers[:], root.level
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Lightning only warns of missing weights, and the model would score with random ones.
            warnings.filterwarnings("error", "Found keys that are in the model state dict but not in the checkpoint")
            yield
    finally:
        logging.disable(disabled)
        root.handlers[:] = handlers
        root.setLevel(level)


class CometCheckpoint:
    """A hub name, a folder laid out like one, or a .ckpt file in such a folder. At first only its settings are read."""

    def __init__(self, metric: str, name: str) -> None:
        require_extra(f"the metric {metric}", "comet", "comet", "pkg_resources", "yaml")
        import yaml

        self.metric, self.name = metric, name
        self._offline_step = f"add --metric-models {metric_model_key(metric)}=DIR"
        self._file = Path(name).absolute() if Path(name).is_file() else None
        location = str(self._file.parent.parent) if self._file else name
        folder = model_folder(location, [_HPARAMS], _HPARAMS, self._offline_step)
        hparams_file = folder / _HPARAMS
        refuse_lfs_pointers([self._file or folder / _WEIGHTS, hparams_file])
        with naming_load_errors(str(hparams_file)):
            hparams = yaml.load(hparams_file.read_bytes(), yaml.BaseLoader)
            class_name, self._encoder = hparams["class_identifier"], hparams["pretrained_model"]
        if class_name not in (*_REGRESSION, *_UNIFIED, "ranking_metric"):
            raise UserError(f"{hparams_file}: unknown class_identifier {class_name!r}")
        segments = hparams.get("input_segments", ["mt", "src", "ref"])
        self.reads_source = "src" in segments
        self.reads_reference = "ref" in segments and class_name != "referenceless_regression_metric"
        self.can_go_without_reference = self.reads_source and class_name not in ("regression_metric", "ranking_metric")
        self.pools_by_average = class_name in _REGRESSION and hparams.get("pool", "avg") == "avg"
        self.concatenates_inputs = class_name in _UNIFIED
        # The checkpoint holds neither the encoder's config nor its tokenizer.
        offline_step = f"set pretrained_model to DIR in {hparams_file}"
        encoder = model_folder(self._encoder, TOKENIZER_FILES, "config.json", offline_step)
        self._config_files = [hparams_file, *files_in(encoder, TOKENIZER_FILES)]

    @cached_property
    def _weight_file(self) -> Path:
        return self._file or model_folder(self.name, [_HPARAMS, _WEIGHTS], _WEIGHTS, self._offline_step) / _WEIGHTS

    @cached_property
    def version(self) -> str:
        return f"model:{self.name}|weights:{files_digest(self._weight_file)}|config:{files_digest(*self._config_files)}"

    def load(self) -> Any:
        with quietly():
            try:
                from comet import load_from_checkpoint
            except ImportError as error:
                raise missing_extra(f"the metric {self.metric}", "comet", str(error)) from None
            with naming_load_errors(self.name, self._config_files):
                # By default the hyperparameters inside the checkpoint win, and would override a local encoder.
                return load_from_checkpoint(str(self._weight_file), reload_hparams=Path(self._encoder).is_dir()).eval()


# ---- Running it, without Lightning's trainer, which would start another process group ----


class Text(NamedTuple):
    context: tuple[str, ...]  # the encoder reads each part and a separator, but the pooling leaves them out
    segment: str


class Triple(NamedTuple):
    mt: Text
    src: Text
    ref: Text | None


class Embedding(NamedTuple):
    vector: Tensor
    over_long: bool  # the segment does not fit the encoder
    context_cut: bool


class Prediction(NamedTuple):
    score: float
    over_long: bool
    context_cut: bool


def _states_to_float32(_: object, __: object, outputs: dict[str, Any]) -> dict[str, Any]:
    """A forward hook for the encoder, so that layer mixing, pooling and the estimator run in float32."""
    states = {name: outputs[name].float() for name in ("sentemb", "wordemb")}
    return outputs | states | {"all_layers": [layer.float() for layer in outputs["all_layers"]]}


class CometModel:
    """Keeps float32 weights on the host. To score, it copies them to the device, with the encoder in any dtype."""

    def __init__(self, checkpoint: CometCheckpoint, device: torch.device) -> None:
        self.checkpoint, self.device = checkpoint, device
        self._dtype: torch.dtype | None = None  # of the encoder on the device; None while it is offloaded
        with naming_load_errors(checkpoint.name), stopwatch.loading():
            self.model = checkpoint.load().cpu()
        self._host_weights = [(weight, weight.data) for weight in self.model.parameters()]
        self.model.encoder.register_forward_hook(_states_to_float32)
        self.tokenizer = self.model.encoder.tokenizer
        self._max_tokens = self.model.encoder.max_positions - 4  # COMET's 510 tokens, less <s> and </s>

    @property
    def is_offloaded(self) -> bool:
        return self._dtype is None

    def offload(self) -> None:
        was_on_a_gpu = not self.is_offloaded and self.device.type != "cpu"
        self._dtype = None
        for weight, on_host in self._host_weights:
            weight.data = on_host
        if was_on_a_gpu:
            with stopwatch.loading():
                self.model.cpu()
                free_memory(self.device)

    def _to_device(self, dtype: torch.dtype) -> None:
        self.offload()
        with naming_memory_errors(self.checkpoint.name), stopwatch.loading():
            moved = (weight for weight in self.model.parameters() if weight.device != self.device)
            make_room(dtype.itemsize * sum(weight.numel() for weight in moved))
            self.model.encoder.to(self.device, dtype)
            self.model.to(self.device)
        self._dtype = dtype

    def score(self, triples: Sequence[Triple], cache: dict[Text, Embedding], dtype: torch.dtype) -> list[Prediction]:
        """Score each distinct triple once, so that equal ones tie exactly. New embeddings are added to `cache`.

        A triple that overflows in 16 bits is scored again in float32.
        """
        distinct = list(dict.fromkeys(triples))
        if self._dtype != dtype:
            self._to_device(dtype)
        with naming_memory_errors(self.checkpoint.name), torch.inference_mode():
            scored = self._regress(distinct, cache) if self.checkpoint.pools_by_average else self._predict(distinct)
        overflowed = [triple for triple in distinct if not math.isfinite(scored[triple].score)]
        if overflowed and dtype != torch.float32:
            scored.update(zip(overflowed, self.score(overflowed, {}, torch.float32), strict=True))
        return [scored[triple] for triple in triples]

    def _tokenize(self, texts: Sequence[str]) -> dict[str, list[int]]:
        distinct = list(dict.fromkeys(texts))
        rows = self.tokenizer(distinct, add_special_tokens=False, verbose=False)["input_ids"]
        return dict(zip(distinct, rows, strict=True))

    def _embed(self, texts: list[Text]) -> dict[Text, Embedding]:
        # Tokenizing part by part gives the same tokens, and shows where the segment starts even if it holds "</s>".
        tokens = self._tokenize([part for text in texts for part in (*text.context, text.segment)])
        cls, separator, limit = self.tokenizer.cls_token_id, self.tokenizer.sep_token_id, self._max_tokens
        rows, context_lengths, text_indices, flags = [], [], [], []
        for index, text in enumerate(texts):
            segment = tokens[text.segment]
            context = [token for part in text.context for token in (*tokens[part], separator)]
            excess = max(0, len(context) + len(segment) - limit)
            flags.append((len(segment) > limit, bool(context and excess)))
            # An over-long segment is read in windows and pooled over all of them, so that none of it goes unseen.
            for start in range(0, max(1, len(segment)), limit):
                rows.append([cls, *context[excess:], *segment[start : start + limit], separator])
                context_lengths.append(len(context[excess:]))
                text_indices.append(index)

        sums, sizes = torch.zeros(len(texts), self.model.encoder.output_units), torch.zeros(len(texts), 1)
        for batch, ids, mask in padded_batches(rows, self.tokenizer.pad_token_id, self.device):
            layers = self.model.encoder(ids, mask)["all_layers"]
            mix = self.model.layerwise_attention
            states = mix(layers, mask) if mix else layers[self.model.hparams.layer]
            positions = torch.arange(ids.shape[1], device=self.device)
            context_ends = torch.tensor([context_lengths[i] for i in batch], device=self.device)
            pooled = mask * ((positions == 0) | (positions > context_ends[:, None]))
            # As in COMET, a "<pad>" in the text counts as a token but adds nothing.
            weights = pooled * (ids != self.tokenizer.pad_token_id)
            indices = torch.tensor([text_indices[i] for i in batch])
            sums.index_add_(0, indices, (states * weights[..., None]).sum(1).cpu())
            sizes.index_add_(0, indices, pooled.sum(1, keepdim=True).float().cpu())
        return {text: Embedding(vector, *flag) for text, vector, flag in zip(texts, sums / sizes, flags, strict=True)}

    def _estimate(self, mt: Tensor, src: Tensor, ref: Tensor | None = None) -> Tensor:
        if ref is not None:
            return self.model.estimate(src, mt, ref).score
        return self.model.estimator(torch.cat((mt, src, mt * src, (mt - src).abs()), 1)).view(-1)

    def _regress(self, triples: list[Triple], cache: dict[Text, Embedding]) -> dict[Triple, Prediction]:
        """Run a regression model. It encodes a triple's texts separately, so each distinct text is encoded once."""
        if new := list(dict.fromkeys(text for triple in triples for text in triple if text and text not in cache)):
            cache |= self._embed(new)
        scored = []
        for start in range(0, len(triples), _ESTIMATOR_ROWS):
            rows = [[cache[text] for text in triple if text] for triple in triples[start : start + _ESTIMATOR_ROWS]]
            sides = [torch.stack([e.vector for e in side]).to(self.device) for side in zip(*rows, strict=True)]
            for score, row in zip(self._estimate(*sides).tolist(), rows, strict=True):
                scored.append(Prediction(score, any(e.over_long for e in row), any(e.context_cut for e in row)))
        return dict(zip(triples, scored, strict=True))

    def _predict(self, triples: list[Triple]) -> dict[Triple, Prediction]:
        """Run any other model through its `predict_step`, and flag the inputs that it truncates."""
        sides = ("mt", "src", "ref") if self.checkpoint.reads_source else ("mt", "ref")
        samples = [{side: text.segment for side in sides if (text := getattr(triple, side))} for triple in triples]
        tokens = self._tokenize([text for sample in samples for text in sample.values()])
        lengths = [[len(tokens[text]) for text in sample.values()] for sample in samples]
        encoder, concatenates = self.model.encoder, self.checkpoint.concatenates_inputs
        totals = [sum(parts) + 2 + encoder.size_separator * (len(parts) - 1) for parts in lengths]
        scored = {}
        for batch in length_batches(totals, self.device):
            inputs = self.model.prepare_for_inference([samples[i] for i in batch])
            output = self.model.predict_step(self.model.transfer_batch_to_device(inputs, self.device, 0))
            for i, score in zip(batch, output.scores.tolist(), strict=True):
                over_long = max(lengths[i]) > self._max_tokens or (concatenates and totals[i] > encoder.max_positions)
                scored[triples[i]] = Prediction(score, over_long, context_cut=False)
        return scored


# ---- The metrics ----


def _in_context(segment: str, earlier: Sequence[str], preset: str) -> Text:
    """Return the parts of `" </s> ".join([*earlier, segment])`. The released code first joins `earlier` into one."""
    if not earlier:
        return Text((), segment)
    first, *others = ["\n".join(earlier)] if preset == "released" else earlier
    return Text((f"{first} ", *(f" {text} " for text in others)), f" {segment}")


def _in_direction(row: Segment, direction: Direction) -> Segment:
    """Swap the sides of a chat turn in the opposite direction, so that a text and its context share a language."""
    if row.direction == direction or not all((*row.direction, *direction)):
        return row
    row_codes, codes = (list(map(language_code, pair.languages.values())) for pair in (row.direction, direction))
    is_opposite = row_codes != codes and row_codes == codes[::-1]
    return row._replace(src=row.ref or "", ref=row.src) if is_opposite else row


class CometMetric(RatioMetric):
    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        self.name, self.device, self._preset = name, ranks.device, settings.comet_context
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
        self._embeddings: dict[Text, Embedding] = {}
        self._has_warned = False

    @cached_property
    def signature(self) -> str:  # type: ignore[override]
        fields = [self.name, self._checkpoint.version]
        if self._dtype != "float32":
            fields.append(f"dtype:{self._dtype}")
        if self._with_context:
            fields.append(f"context:{self._preset}")
        if self._skip:
            fields.append(f"skip:{self._skip}")
        return "|".join([*fields, f"unbabel-comet:{metadata.version('unbabel-comet')}"])

    @cached_property
    def model(self) -> CometModel:
        """The model is shared with the other metrics that are alive, and kept for a recipe's later stages."""
        key, load = (self._checkpoint.version, self.device), partial(CometModel, self._checkpoint, self.device)
        return cached(metric_model_key(self.name), key, lambda: shared_model(key, load))

    def release(self) -> None:
        self._embeddings.clear()
        if "model" in vars(self):
            self.model.offload()

    def _triple(self, sentence: Sentence, output: str, part: str) -> Triple:
        count = _CONTEXT_SENTENCES[self._preset] if part == "d-comet" else 0
        earlier = [_in_direction(row, sentence.direction) for row in islice(sentence.preceding(), count)][::-1]
        references = [row.ref for row in earlier if row.ref and row.ref.strip()]
        return Triple(
            mt=_in_context(output, references, self._preset),
            src=_in_context(sentence.src, [row.src for row in earlier if row.src.strip()], self._preset),
            ref=_in_context(sentence.ref or "", references, self._preset) if self.needs_reference else None,
        )

    def _score(
        self, sentences: Sequence[Sentence], outputs: Sequence[str], embeddings: dict[Text, Embedding]
    ) -> tuple[Statistics, Statistics]:
        """Return the scores, [outputs, parts], and the flags, [outputs, tallies]."""
        if self._with_context and not self._has_warned and any(s.doc is None for s in sentences):
            self._has_warned = True
            log.warning("the corpus has no documents, so d-COMET has no context and equals COMET")
        pairs, predictions = list(zip(sentences, outputs, strict=True)), []
        for start in range(0, len(pairs), _OUTPUTS_AT_ONCE):
            chunk = pairs[start : start + _OUTPUTS_AT_ONCE]
            triples = [self._triple(sentence, output, part) for sentence, output in chunk for part in self._parts]
            if len(self._embeddings) > _CACHED_EMBEDDINGS:
                self._embeddings.clear()
            predictions += self.model.score(triples, embeddings, getattr(torch, self._dtype))
        table = np.array(predictions, np.float64).reshape(len(pairs), len(self._parts), 3)
        if not np.isfinite(table).all():
            raise UserError(f"{self._checkpoint.name} gave a score that is not a number; its weights may be damaged")
        return table[:, :, 0], table[:, :, 1 : 1 + len(self.tallies)].max(1)

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        scores, flags = self._score(sentences, outputs, self._embeddings)
        rows = np.column_stack([scores.mean(1), np.ones(len(scores)), flags])
        rows[[sentence.doc is not None and sentence.index < self._skip for sentence in sentences]] = 0
        return rows

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ScoresByName:
        scores, flags = self._score(sentences, outputs, embeddings={})
        parts = dict(zip(self._parts, scores.T.tolist(), strict=True))
        return parts | {self.name: scores.mean(1).tolist()} | dict(zip(self.tallies, flags.T.tolist(), strict=True))
