"""The tokenizer of OPUS-MT: a SentencePiece model for each side, and one vocab.json that numbers the pieces of both."""

import copy
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

from cplcore.corpus.languages import TARGET_TAG_FORM
from cplcore.prompts.new_tokens import ExtendedVocabulary
from cplcore.prompts.tokens import NewTokens, TokenizerFiles, Tokens, read_tokenizer_files
from cplcore.prompts.vocabulary import listed_tokens, named_tokens, read_sentencepiece, with_more_pieces
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import read_json_object, refuse_lfs_pointers
from cplcore.seq2seq.config import EncoderDecoderConfig
from cplcore.seq2seq.prompts import Seq2SeqTokenizer
from cplcore.seq2seq.vocabulary import Vocabulary, hide_control_tokens

SOURCE_PIECES, _TARGET_PIECES = "source.spm", "target.spm"


def _read_side(path: Path) -> Tokenizer:
    refuse_lfs_pointers([path])
    try:
        return read_sentencepiece(path, {})
    except ValueError as error:
        raise UserError(f"{path}: not a usable tokenizer: {error if path.is_file() else 'no such file'}") from None


class OpusTokenizer(Seq2SeqTokenizer):
    def __init__(self, folder: Path, model_config: EncoderDecoderConfig, adapter_files: TokenizerFiles = ()) -> None:
        super().__init__(folder, model_config, adapter_files)
        self.stated_target = None if self.target_tags else self._config.get("target_lang")
        self._pad_id = self._ids.get(named_tokens(self._config).get("pad_token", "<pad>"))
        self.known_ids = self.known_ids[self.known_ids != self._pad_id]  # Marian has no such token, and never writes it

    def _read_vocabulary(self) -> Vocabulary:
        folder = self._vocabulary_folder
        if self._config.get("separate_vocabs"):
            raise UserError(f"{folder}: a separate vocabulary for the target (separate_vocabs) is not supported")
        ids = read_json_object(folder / "vocab.json")
        if not all(isinstance(token_id, int) and token_id >= 0 for token_id in ids.values()):
            raise UserError(f"{folder / 'vocab.json'}: it must give an id for each piece")
        listed = {token.content: token_id for token_id, token in listed_tokens(folder, self._config).items()}
        self._added = {piece: token_id for piece, token_id in listed.items() if piece not in ids}
        _read_side(folder / _TARGET_PIECES)  # so that a fault shows now
        return Vocabulary(self._side(SOURCE_PIECES), listed | ids, self._added, False)

    def _side(self, name: str) -> Tokenizer:
        tokenizer = _read_side(self._vocabulary_folder / name)
        tokenizer.add_special_tokens([piece for piece in self._added if TARGET_TAG_FORM.fullmatch(piece)])
        tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in self._added])
        return tokenizer

    @cached_property
    def target_side(self) -> "OpusTokenizer":
        side = copy.copy(self)
        side._original = self._side(_TARGET_PIECES)
        side._encoder = hide_control_tokens(self._controls, side._original)
        return side

    def encode_texts(self, texts: Sequence[str]) -> list[Tokens]:
        """Look pieces up by their text, since vocab.json may have a character that this side's model lacks."""

        def token_id(piece: str) -> int | None:
            return self.unknown_id if piece in self._controls else self._ids.get(piece, self.unknown_id)

        encodings = self._encoder.encode_batch(list(texts), add_special_tokens=False)
        return [np.array(list(map(token_id, encoding.tokens)), np.int32) for encoding in encodings]

    def _target_tag_ids(self, tag: str) -> list[int]:
        return [self._ids[tag]]

    def _generation_config(self, target: str | None) -> dict[str, Any]:
        banned = {} if self._pad_id is None else {"bad_words_ids": [[self._pad_id]]}
        return super()._generation_config(target) | banned

    def with_tokens(self, tokens: Mapping[str, str], languages: Sequence[str]) -> NewTokens:
        """transformers has no other class for two SentencePiece models, so they are extended in their own format."""
        files = dict(read_tokenizer_files(self._vocabulary_folder))
        vocabulary = ExtendedVocabulary(self._original, self._ids)
        self._add_languages(vocabulary, languages)
        related, ids = vocabulary.related, vocabulary.ids
        for name, side in ((SOURCE_PIECES, self._original), (_TARGET_PIECES, self.target_side._original)):
            pieces = side.get_vocab()
            extended = ExtendedVocabulary(side, pieces)
            extended.add_tokens(tokens)
            files[name] = with_more_pieces(files[name], extended.new_pieces, extended.best_score)
            for piece in extended.new_pieces:
                if piece not in ids:
                    ids[piece] = max(ids.values()) + 1
                    old_pieces = map(side.id_to_token, extended.related[extended.ids[piece]])
                    related[ids[piece]] = [self._ids.get(old, self._ids["<unk>"]) for old in old_pieces]
        files["vocab.json"] = json.dumps(ids, indent=2).encode()
        return NewTokens(tuple(files.items()), related)
