"""An encoder-decoder's checkpoint. Unlike a decoder's, it may hold tied tensors by any name."""

from dataclasses import replace

from cplcore.model.checkpoint import Checkpoint
from cplcore.model.decoder import HEAD
from cplcore.prompts.tokens import TokenizerFiles
from cplcore.runtime.errors import UserError
from cplcore.seq2seq.config import EncoderDecoderConfig
from cplcore.seq2seq.network import HEAD_BIAS, EncoderDecoder, embedding_names
from cplcore.seq2seq.opus import SOURCE_PIECES, OpusTokenizer
from cplcore.seq2seq.prompts import Seq2SeqPrompter, Seq2SeqTokenizer
from cplcore.settings import PromptSettings

# Sinusoidal tables, which we compute, and a bias that the first T5 models hold and never use.
_UNUSED_SUFFIXES = (
    ".embed_positions.weight",
    ".embed_positions.weights",
    ".EncDecAttention.relative_attention_bias.weight",
)


class Seq2SeqCheckpoint(Checkpoint):
    config_class = EncoderDecoderConfig
    network_class = EncoderDecoder

    def _read_tokenizer(self, use_template: bool, files: TokenizerFiles, has_new_tokens: bool) -> Seq2SeqTokenizer:
        tokenizer_class = OpusTokenizer if (self.folder / SOURCE_PIECES).is_file() else Seq2SeqTokenizer
        return tokenizer_class(self.folder, self.config, files if has_new_tokens else ())

    def prompter(self, settings: PromptSettings, tokenizer: Seq2SeqTokenizer) -> Seq2SeqPrompter:
        return Seq2SeqPrompter(settings, tokenizer)

    def _config_as_stored(self) -> EncoderDecoderConfig:
        config = self.config
        # Of tensors that are tied, a file may hold any one.
        names = embedding_names(config)
        self._tied_names = [names["decoder"]] if config.own_source_embedding else list(names.values())
        if config.tie_word_embeddings:
            self._tied_names.append(HEAD)
        if stored := next((name for name in self._tied_names if name in self._tensors), None):
            self._tensors[self._tied_names[0]] = self._tensors[stored]
        for name in self._tied_names[1:]:
            if name != HEAD and self._differ(self._tied_names[0], name):
                raise UserError(f"{self.folder}: {name} differs from {stored}, but config.json says that they are one")
        return replace(
            config,
            tie_word_embeddings=config.tie_word_embeddings and not self._differ(self._tied_names[0], HEAD),
            has_head_bias=HEAD_BIAS in self._tensors and bool(self._tensor(HEAD_BIAS).any()),
        )

    def _may_go_unused(self, key: str) -> bool:
        return key in (*self._tied_names, HEAD_BIAS) or key.endswith(_UNUSED_SUFFIXES)

    def _is_projection(self, key: str) -> bool:
        return key.endswith((".fc2.weight", ".wo.weight", ".out_proj.weight", ".o.weight"))
