"""The encoder's layers and the decoder's."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cplcore.model.network import Network
from cplcore.seq2seq.batch import Fed
from cplcore.seq2seq.config import EncoderDecoderConfig, InnerDropout
from cplcore.seq2seq.ends import Ends
from cplcore.seq2seq.lightconv import LightConv
from cplcore.seq2seq.mega import MegaAttention, MegaCrossAttention
from cplcore.seq2seq.sublayers import CrossAttention, FeedForward, SelfAttention, Sublayer, Surroundings


class _Layer(nn.Module):
    def __init__(self, config: EncoderDecoderConfig, number: int, decodes: bool) -> None:
        super().__init__()
        stack, mega = config.decoder if decodes else config.encoder, config.mega
        self.own: Sublayer
        if mega:
            self.own = MegaAttention(config, mega, decodes)
        else:
            self.own = LightConv(config, stack, number, decodes) if stack.windows else SelfAttention(config, stack)
        if decodes:
            self.cross = MegaCrossAttention(config, mega) if mega else CrossAttention(config)
        self.feed_forward = FeedForward(config, stack, 1 + decodes)

    def forward(self, x: Tensor, around: Surroundings) -> Tensor:
        for sublayer in self.children():
            x = sublayer(x, around)
        return x


class TwoStacks(Network):
    config: EncoderDecoderConfig
    logits_bias: Tensor | None

    def __init__(self, config: EncoderDecoderConfig) -> None:
        super().__init__(config)

        def table(is_there: bool) -> nn.Parameter | None:
            return nn.Parameter(torch.empty_like(self.embedding)) if is_there else None

        self.embedding = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size))
        self.source_embedding = table(config.own_source_embedding)
        self.untied_head = table(not config.tie_word_embeddings)
        self.register_buffer("logits_bias", torch.empty(1, config.vocab_size) if config.has_head_bias else None)
        self.encoder_ends, self.decoder_ends = Ends(config, config.encoder, False), Ends(config, config.decoder, True)
        self.layers = nn.ModuleList(
            _Layer(config, number, decodes)
            for decodes, stack in ((False, config.encoder), (True, config.decoder))
            for number in range(stack.layers)
        )

    @property
    def head_bias(self) -> Tensor | None:
        return None if self.logits_bias is None else self.logits_bias[0].to(self.head.dtype)

    @property
    def decoder_layers(self) -> list[Any]:
        return list(self.layers)[self.config.encoder.layers :]

    def _through(
        self, fed: Fed, embedding: Tensor, ends: Ends, layers: Iterable[tuple[nn.Module, Tensor | None]], **given: Any
    ) -> Tensor:
        rates = self.config.inner_dropout if self.dropout else InnerDropout()
        around = Surroundings(self.kernels, self.dropout, rates, ends.with_positions(fed.own), fed.source, **given)
        x = ends.begin(F.embedding(fed.tokens, embedding), fed.positions, self.dropout)
        for layer, cache in layers:
            if self.activation_checkpointing and torch.is_grad_enabled():
                x = checkpoint(layer, x, around, use_reentrant=False, preserve_rng_state=bool(self.dropout))
            else:
                x = layer(x, around._replace(cache=cache))
        return ends.end(x, around)

    def encode(self, fed: Fed) -> Tensor:
        embedding = self.embedding if self.source_embedding is None else self.source_embedding
        layers = zip(self.layers, [None] * self.config.encoder.layers, strict=False)
        return self._through(fed, embedding, self.encoder_ends, layers)

    def decode(self, fed: Fed, encoded: Tensor) -> Tensor:
        layers = ((layer, None) for layer in self.decoder_layers)
        return self._through(fed, self.embedding, self.decoder_ends, layers, encoded=encoded)

    def decode_cached(self, fed: Fed, caches: Sequence[Tensor], places: Tensor) -> Tensor:
        """`fed`'s keys are rows of each layer's cache, to which its tokens are added at `places`."""
        layers = zip(self.decoder_layers, caches, strict=True)
        return self._through(fed, self.embedding, self.decoder_ends, layers, places=places)
