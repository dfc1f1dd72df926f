"""ALTI+ (Ferrando et al., 2022): the share of an NLLB model's predictions that comes from the source.

The score is the `avg_sc` of Meta's stopes, whose own code runs on fairseq alone.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.languages import find_language, require_language
from cplcore.metrics import NotForDirection
from cplcore.metrics.pretrained import TransformerMetric
from cplcore.runtime.errors import UserError, flag
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.text import read_json_object
from cplcore.settings import MetricSettings

_CHUNK_ELEMENTS = 2**24  # of the [queries, keys, hidden] vectors held at once
# The variety that NLLB has for a language of which it has several.
_USUAL_VARIETIES = {"ar": "arb", "fa": "pes", "ku": "kmr", "ms": "zsm", "no": "nob", "zh": "zho"}


def language_token(spelling: str, tokens: Sequence[str]) -> str | None:
    """NLLB's token for a language, such as deu_Latn for de."""
    if spelling in tokens:
        return spelling
    language = require_language(spelling)
    codes = {language.to_alpha3(), _USUAL_VARIETIES.get(str(language.language))}
    tokens = [token for token in tokens if len(token) == 8 and token[3] == "_"]
    found = [token for token in tokens if token[:3] in codes]
    found = found or [t for t in tokens if (own := find_language(t)) and own.language == language.language]
    if len(found) > 1 or language.script:
        found = [token for token in found if token[4:] == language.maximize().script]
    return found[0] if len(found) == 1 else None


def contributions(attention: Any, seen: dict[nn.Module, Tensor], residual: Tensor, is_self: bool) -> Tensor:
    """[queries, keys]: each key's share in an attention block's output. In cross-attention the residual comes last.

    The output is a sum of one vector a key, and a key counts by how much nearer to that sum its vector is than zero.
    """
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    q, k, v = (seen[layer].unflatten(1, (attention.num_heads, -1)) for layer in projections)
    logits = torch.einsum("qhd,khd->qhk", q, k) * q.shape[-1] ** -0.5
    places = torch.arange(len(q), device=q.device)
    if is_self:
        logits = logits.masked_fill(places > places[:, None, None], -torch.inf)
    values = torch.einsum("khd,ohd->kho", v, attention.out_proj.weight.unflatten(1, (attention.num_heads, -1)))
    shares = []
    for rows in places.split(max(1, _CHUNK_ELEMENTS // (len(k) * residual.shape[1]))):
        vectors = torch.einsum("qhk,kho->qko", logits[rows].softmax(-1), values)
        if is_self:
            vectors[rows - rows[0], rows] += residual[rows]
        else:
            vectors = torch.cat([vectors, residual[rows, None]], 1)
        output = vectors.sum(1, keepdim=True) + attention.out_proj.bias
        shares.append((output.abs() - (output - vectors).abs()).sum(-1).clamp(min=0))
    total = torch.cat(shares)
    return total / total.sum(1, keepdim=True)


class AltiMetric(TransformerMetric):
    architecture = "M2M100Model"
    needs_reference = False
    needs_source = True
    tallies = ("over-long", "undefined")

    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        super().__init__(name, settings, ranks)
        if read_json_object(self.folder / "config.json").get("model_type") != "m2m_100":
            raise UserError(f"{name} needs a dense NLLB model; {self.model_name} is none")
        self._tokenizer = self.read_tokenizer(self.folder)
        self._languages = []
        for option in ("src_lang", "tgt_lang"):
            spelling = settings.language(option, name)
            if not (token := language_token(spelling, list(self._tokenizer.get_added_vocab()))):
                raise NotForDirection(
                    f"{flag(option)}: {self.model_name} lacks {spelling!r}; give its own code, such as deu_Latn"
                )
            self._languages.append(token)
        self.settings = f"|languages:{'-'.join(self._languages)}"

    def source_shares(self, source: list[int], target: list[int]) -> Tensor:
        """For each of the decoder's inputs, how much of its last state goes back to the source."""
        seen: dict[nn.Module, Tensor] = {}

        def keep(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            """A projection's output, or a norm's input, which is its block's residual."""
            seen[module] = output[0] if isinstance(module, nn.Linear) else inputs[0][0]

        layers = self.model.decoder.layers
        with ExitStack() as hooks:
            for module in layers.modules():
                if isinstance(module, nn.Linear | nn.LayerNorm):
                    hooks.enter_context(module.register_forward_hook(keep))
            ids = [torch.tensor([tokens], device=self.device) for tokens in (source, target)]
            self.model(input_ids=ids[0], decoder_input_ids=ids[1], use_cache=False)

        # The encoder only moves shares between source tokens, so their sum needs no rollout of its layers.
        shares = torch.zeros(len(target), device=self.device)
        for layer in layers:
            own = contributions(layer.self_attn, seen, seen[layer.self_attn_layer_norm], is_self=True)
            cross = contributions(layer.encoder_attn, seen, seen[layer.encoder_attn_layer_norm], is_self=False)
            shares = cross[:, :-1].sum(1) + cross[:, -1] * (own @ shares)
        return shares

    def rows(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> list[list[float]]:
        tokenizer, room, rows = self._tokenizer, self.model.config.max_position_embeddings - 2, []
        source_language, target_language = tokenizer.convert_tokens_to_ids(self._languages)
        for sentence, output in zip(sentences, outputs, strict=True):
            source, target = tokenizer([sentence.src, output], add_special_tokens=False, verbose=False)["input_ids"]
            source_ids = [source_language, *source[:room], tokenizer.eos_token_id]
            target_ids = [tokenizer.eos_token_id, target_language, *target[:room]]
            share = self.source_shares(source_ids, target_ids).mean()
            defined = bool(share.isfinite())  # not where no token of a row counts at all
            rows.append([share.item() if defined else 0, defined, max(len(source), len(target)) > room, not defined])
        return rows
