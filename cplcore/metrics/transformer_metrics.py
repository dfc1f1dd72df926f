"""The metrics that run one model of the transformers library: MetricX, coherence and ALTI+."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.languages import find_language, require_language
from cplcore.metrics import UnsupportedDirection
from cplcore.metrics.base import ScoresByName
from cplcore.metrics.pretrained import TOKENIZER_FILES, TransformerMetric, model_folder, padded_batches
from cplcore.runtime.errors import UserError, flag, require_extra
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.text import read_json_object
from cplcore.settings import MetricSettings


class MetricX(TransformerMetric):
    """MetricX-24 (Juraska et al., 2024): an mT5 whose first logit for one token is an error score from 0 to 25."""

    architecture = "MT5ForConditionalGeneration"
    higher_is_better = False
    needs_source = True
    scale = 1.0
    tallies = ("over-long",)

    SCORE_TOKEN = 250089  # <extra_id_10>
    WORST_SCORE = 25
    MAX_TOKENS = 1536

    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        super().__init__(name, settings, ranks)
        self.needs_reference = name != "metricx-qe"
        config = read_json_object(self.folder / "config.json")
        if config.get("model_type") != "mt5" or config.get("vocab_size", 0) <= self.SCORE_TOKEN:
            raise UserError(f"{name} needs an mT5 model with mT5's vocabulary; {self.model_name} is none")
        folder = self.folder
        if not any((folder / file).is_file() for file in ("spiece.model", "tokenizer.json")):  # as published
            offline_step = "copy DIR's spiece.model and tokenizer_config.json into the folder of the MetricX model"
            folder = model_folder("google/mt5-xl", TOKENIZER_FILES, "spiece.model", offline_step)
        self._tokenizer = self.load_tokenizer(folder)

    def _input_text(self, sentence: Sentence, output: str) -> str:
        text = f"source: {sentence.src} candidate: {output}"
        return f"{text} reference: {sentence.ref or ''}" if self.needs_reference else text

    def rows(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> list[list[float]]:
        texts = [self._input_text(sentence, output) for sentence, output in zip(sentences, outputs, strict=True)]
        distinct = list(dict.fromkeys(texts))  # so that equal candidates tie exactly
        tokens = self._tokenizer(distinct, add_special_tokens=False, verbose=False)["input_ids"]
        # The model reads no end-of-text token, though its limit counts one.
        truncated, rows = [ids[: self.MAX_TOKENS - 1] for ids in tokens], {}
        for batch, ids, mask in padded_batches(truncated, 0, self.device):
            logits = self.model(ids, mask, decoder_input_ids=torch.zeros_like(ids[:, :1]), use_cache=False).logits
            for i, score in zip(batch, logits[:, 0, self.SCORE_TOKEN].clamp(0, self.WORST_SCORE).tolist(), strict=True):
                rows[distinct[i]] = [score, 1, len(tokens[i]) >= self.MAX_TOKENS]
        return [rows[text] for text in texts]

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ScoresByName:
        errors = self.statistics(sentences, outputs)[:, 0]
        return {self.name: (1 - errors / self.WORST_SCORE).tolist()}


class Coherence(TransformerMetric):
    """The cosine between the embeddings of an output and of the one before it. A document's first has no score."""

    needs_reference = False
    needs_documents = True
    tallies = ("pairs with an empty side", "over-long")

    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        super().__init__(name, settings, ranks)
        if (self.folder / "modules.json").is_file():
            require_extra(f"the metric {name}", "metrics", "sentence_transformers")
            self._pooling = "sentence-transformers"
        else:
            # Unsupervised SimCSE trains its pooling layer, but is used without it.
            self._pooling = "cls" if "unsup" in self.model_name.rstrip("/").rpartition("/")[2] else "pooler"
            self._tokenizer = self.load_tokenizer(self.folder)
        self.signature_suffix = f"|pooling:{self._pooling}"

    def load_model(self) -> Any:
        if self._pooling == "sentence-transformers":
            from sentence_transformers import SentenceTransformer

            return SentenceTransformer(str(self.folder), device="cpu")
        return super().load_model()

    def _embed(self, texts: list[str]) -> tuple[Tensor, list[bool]]:
        """Return the texts' embeddings, and whether each was truncated."""
        if self._pooling == "sentence-transformers":
            tokenizer, limit = self.model.tokenizer, self.model.max_seq_length
            vectors = self.model.encode(texts, convert_to_tensor=True, show_progress_bar=False).cpu()
        else:
            tokenizer, config = self._tokenizer, self.model.config
            first_position = config.pad_token_id + 1 if "roberta" in config.model_type else 0
            limit = config.max_position_embeddings - first_position
            rows = tokenizer(texts, truncation=True, max_length=limit)["input_ids"]
            vectors = torch.empty(len(texts), config.hidden_size)
            for batch, ids, mask in padded_batches(rows, tokenizer.pad_token_id, self.device):
                output = self.model(input_ids=ids, attention_mask=mask)
                pooled = output.last_hidden_state[:, 0] if self._pooling == "cls" else output.pooler_output
                vectors[batch] = pooled.cpu()
        return vectors, [len(row) > limit for row in tokenizer(texts, verbose=False)["input_ids"]]

    def rows(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> list[list[float]]:
        vectors, truncated = self._embed(list(outputs))
        rows = [[0.0, 0, 0, over_long] for over_long in truncated]
        # A row that is blank on every side is no sentence.
        present = [i for i, s in enumerate(sentences) if f"{s.src}{s.ref or ''}{outputs[i]}".strip()]
        for previous, i in pairwise(present):
            if sentences[previous].doc == sentences[i].doc and sentences[previous].index < sentences[i].index:
                # Two empty outputs have a cosine of 1, which must not pass for coherence.
                empty = not (outputs[previous].strip() and outputs[i].strip())
                cosine = 0 if empty else torch.cosine_similarity(vectors[previous], vectors[i], 0).item()
                rows[i][:3] = cosine, 1, empty
        return rows


_CHUNK_ELEMENTS = 2**24  # bounds the [queries, keys, hidden] tensor in `_contributions`
_NLLB_VARIETIES = {"ar": "arb", "fa": "pes", "ku": "kmr", "ms": "zsm", "no": "nob", "zh": "zho"}  # where it has several


class Alti(TransformerMetric):
    """ALTI+ (Ferrando et al., 2022): the share of an NLLB model's predictions that comes from the source.

    The score is the `avg_sc` of Meta's stopes, whose code runs only on fairseq.
    """

    architecture = "M2M100Model"
    needs_reference = False
    needs_source = True
    tallies = ("over-long", "undefined")

    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        super().__init__(name, settings, ranks)
        if read_json_object(self.folder / "config.json").get("model_type") != "m2m_100":
            raise UserError(f"{name} needs a dense NLLB model; {self.model_name} is none")
        self._tokenizer = self.load_tokenizer(self.folder)
        self._languages = []
        for option in ("src_lang", "tgt_lang"):
            spelling = settings.language(option, name)
            if not (token := nllb_language_token(spelling, list(self._tokenizer.get_added_vocab()))):
                raise UnsupportedDirection(
                    f"{flag(option)}: {self.model_name} lacks {spelling!r}; give its own code, such as deu_Latn"
                )
            self._languages.append(token)
        self.signature_suffix = f"|languages:{'-'.join(self._languages)}"

    def rows(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> list[list[float]]:
        tokenizer, limit, rows = self._tokenizer, self.model.config.max_position_embeddings - 2, []
        source_language, target_language = tokenizer.convert_tokens_to_ids(self._languages)
        for sentence, output in zip(sentences, outputs, strict=True):
            source, target = tokenizer([sentence.src, output], add_special_tokens=False, verbose=False)["input_ids"]
            source_ids = [source_language, *source[:limit], tokenizer.eos_token_id]
            target_ids = [tokenizer.eos_token_id, target_language, *target[:limit]]
            share = self._source_shares(source_ids, target_ids).mean()
            defined = bool(share.isfinite())  # it is NaN if, for some query, no key contributes anything
            rows.append([share.item() if defined else 0, defined, max(len(source), len(target)) > limit, not defined])
        return rows

    def _source_shares(self, source: list[int], target: list[int]) -> Tensor:
        """Return, for each of the decoder's inputs, how much of its last state comes from the source."""
        activations: dict[nn.Module, Tensor] = {}

        def record(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            """Keep a projection's output, or a norm's input, which is its block's residual."""
            activations[module] = output[0] if isinstance(module, nn.Linear) else inputs[0][0]

        layers = self.model.decoder.layers
        with ExitStack() as hooks:
            for module in layers.modules():
                if isinstance(module, nn.Linear | nn.LayerNorm):
                    hooks.enter_context(module.register_forward_hook(record))
            source_ids, target_ids = (torch.tensor([tokens], device=self.device) for tokens in (source, target))
            self.model(input_ids=source_ids, decoder_input_ids=target_ids, use_cache=False)

        # The encoder only moves shares between source tokens, so their sum needs no rollout of its layers.
        shares = torch.zeros(len(target), device=self.device)
        for layer in layers:
            within = _contributions(layer.self_attn, layer.self_attn_layer_norm, activations, is_self=True)
            cross = _contributions(layer.encoder_attn, layer.encoder_attn_layer_norm, activations, is_self=False)
            shares = cross[:, :-1].sum(1) + cross[:, -1] * (within @ shares)
        return shares


def _contributions(attention: Any, norm: nn.Module, activations: dict[nn.Module, Tensor], is_self: bool) -> Tensor:
    """Return each key's share in an attention block's output, [queries, keys]. Cross-attention's residual comes last.

    The output is a sum of one vector for each key. A key counts by how much nearer its vector is to that sum than zero.
    """
    residual, projections = activations[norm], (attention.q_proj, attention.k_proj, attention.v_proj)
    q, k, v = (activations[layer].unflatten(1, (attention.num_heads, -1)) for layer in projections)
    logits = torch.einsum("qhd,khd->qhk", q, k) * q.shape[-1] ** -0.5
    positions = torch.arange(len(q), device=q.device)
    if is_self:
        logits = logits.masked_fill(positions > positions[:, None, None], -torch.inf)
    values = torch.einsum("khd,ohd->kho", v, attention.out_proj.weight.unflatten(1, (attention.num_heads, -1)))
    chunks = []
    for rows in positions.split(max(1, _CHUNK_ELEMENTS // (len(k) * residual.shape[1]))):
        vectors = torch.einsum("qhk,kho->qko", logits[rows].softmax(-1), values)
        if is_self:
            vectors[rows - rows[0], rows] += residual[rows]
        else:
            vectors = torch.cat([vectors, residual[rows, None]], 1)
        output = vectors.sum(1, keepdim=True) + attention.out_proj.bias
        chunks.append((output.abs() - (output - vectors).abs()).sum(-1).clamp(min=0))
    proximity = torch.cat(chunks)
    return proximity / proximity.sum(1, keepdim=True)


def nllb_language_token(spelling: str, tokens: Sequence[str]) -> str | None:
    """Return the one of `tokens` that stands for a language, such as deu_Latn for de."""
    if spelling in tokens:
        return spelling
    language = require_language(spelling)
    codes = {language.to_alpha3(), _NLLB_VARIETIES.get(str(language.language))}
    tokens = [token for token in tokens if len(token) == 8 and token[3] == "_"]
    matches = [token for token in tokens if token[:3] in codes]
    if not matches:
        matches = [token for token in tokens if (tag := find_language(token)) and tag.language == language.language]
    if len(matches) > 1 or language.script:
        matches = [token for token in matches if token[4:] == language.maximize().script]
    return matches[0] if len(matches) == 1 else None
