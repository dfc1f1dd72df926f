"""An encoder-decoder's prompts and answers as token ids.

A prompt's user turns are the parts of the source, and its assistant turns are earlier translations, with which the
decoder starts. Its system turn holds the two language tags, or for a model without tags, what precedes the source.
MADLAD-400's one tag is part of the text, and counts only at its start.
"""

import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cplcore.corpus.languages import TAG_FORM, TARGET_TAG_FORM
from cplcore.model.metadata import AdapterMetadata
from cplcore.prompts.tokens import ModelTokenizer, Prompt, Tokens, Turn
from cplcore.prompts.vocabulary import named_tokens
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import digest, file_digest, write_json
from cplcore.runtime.text import optional_json_object, read_json_object
from cplcore.seq2seq.config import EncoderDecoderConfig
from cplcore.seq2seq.pieces import CONTROL_FORM, PIECE_FILES, blind_to, read_pieces
from cplcore.seq2seq.tags import find_tag
from cplcore.settings import Direction

_FILES = *PIECE_FILES, "vocab.json", "added_tokens.json", "tokenizer_config.json", "special_tokens_map.json"
_USUAL_CLASSES = {"mbart": "MBart", "m2m_100": "M2M100"}


def two_sides(prompt: Tokens) -> tuple[Tokens, Tokens]:
    """The source, and the decoder's start. They follow a first number, which is minus the source's length."""
    return prompt[1 : 1 - prompt[0]], prompt[1 - prompt[0] :]


class TwoSidedTokenizer(ModelTokenizer):
    def __init__(self, folder: Path, shape: EncoderDecoderConfig) -> None:
        self.folder, self.shape, raw = folder, shape, read_json_object(folder / "config.json")
        stated = optional_json_object(folder / "tokenizer_config.json")
        config = optional_json_object(folder / "special_tokens_map.json") | stated
        kind = config.get("tokenizer_class") or raw.get("tokenizer_class") or _USUAL_CLASSES.get(raw["model_type"], "")
        kind = str(kind).partition("Tokenizer")[0]
        self._original, self._numbers, self._added, self._regained_bytes = read_pieces(folder, config, kind)
        self._kind, self._is_converted = kind, (folder / "tokenizer.json").is_file()
        self._pieces = {number: piece for piece, number in self._numbers.items()}
        self.known_ids = np.unique(list(self._pieces))

        named = {"eos_token": "</s>", "unk_token": "<unk>"} | named_tokens(config)
        self.separator = named.get("sep_token", named["eos_token"])
        for piece in {named["eos_token"], named["unk_token"], self.separator} - self._numbers.keys():
            raise UserError(f"{folder}: the tokenizer lacks its token {piece}")
        self._end, self.unknown_id = self._numbers[named["eos_token"]], self._numbers[named["unk_token"]]
        self.tags = tuple(sorted(piece for piece in self._numbers if TAG_FORM.fullmatch(piece) and not shape.like_t5))
        if raw["model_type"] in _USUAL_CLASSES and not self.tags:
            raise UserError(f"{folder}: the tokenizer's files name no language tags")
        self.target_tags = tuple(sorted(filter(TARGET_TAG_FORM.fullmatch, self._numbers))) if shape.like_t5 else ()
        # Where neither tags nor a request name the languages, the model has those that it was made for.
        self.only_direction = Direction() if self.tags or shape.like_t5 else AdapterMetadata.read(folder).direction
        specials = {token.content for token in self._original.get_added_tokens_decoder().values() if token.special}
        self._controls = {*specials, *self.tags, *named.values(), *filter(CONTROL_FORM.fullmatch, self._numbers)}
        self._controls |= set(self.target_tags)
        self._encoder = blind_to(self._controls, self._original)
        own_pieces = map(self._original.id_to_token, range(max(self._original.get_vocab().values()) + 1))
        self._original_ids = np.array([self._numbers.get(piece, self.unknown_id) for piece in own_pieces], np.int32)

        self.starts_with_tag = kind == "MBart"
        self.tag_follows_source = self.starts_with_tag or bool(config.get("legacy_behaviour"))
        self._start = self._end if shape.start_token is None else shape.start_token
        if self._start >= shape.vocab_size:
            raise UserError(f"{folder / 'config.json'}: decoder_start_token_id is not below vocab_size")
        self.stop_ids, self.forced_tokens = {self._end}, int(bool(self.tags) and not self.starts_with_tag)
        self.was_misread, self._has_warned = bool(self._added or self._regained_bytes or self.target_tags), False
        self._clean_up = bool(config.get("clean_up_tokenization_spaces"))  # ignored, but part of stored identities

    @cached_property
    def identity(self) -> str:
        files = [file_digest(path) for name in (*PIECE_FILES, "vocab.json") if (path := self.folder / name).is_file()]
        controls = {piece: self._numbers.get(piece) for piece in sorted(self._controls)}
        layout = self.starts_with_tag, self.tag_follows_source, self._start, self._end, self.separator
        return digest([files, controls, layout, self._clean_up, *[self._added] * self.was_misread])[:16]

    def _encode(self, texts: Sequence[str]) -> list[Tokens]:
        encoded = self.encode_texts(texts)
        for text, tokens in zip(texts, encoded, strict=True):
            if not self._has_warned and self.unknown_id in tokens:
                start, end = self.spans(text)[tokens.tolist().index(self.unknown_id)]
                log.warning(
                    "the model reads what its vocabulary lacks as <unk>, such as %r in %r", text[start:end], text[:60]
                )
                self._has_warned = True
        return encoded

    def _sides(self, prompt: Prompt) -> tuple[list[str | int], list[str | int]]:
        """The source and the decoder's start, as texts and the ids of control tokens."""
        turns, separator = (Turn("user", prompt),) if isinstance(prompt, str) else prompt, self._numbers[self.separator]
        source, earlier = (
            list[str | int](part for turn in turns if turn.role == role for part in (turn.content, separator))
            for role in ("user", "assistant")
        )
        source[-1], start, request = self._end, [self._start], turns[0].content if turns[0].role == "system" else ""
        if self.tags:
            if len(tags := request.split()) != 2 or not set(tags) <= set(self.tags):
                raise UserError(f"this model's system turn is two of its language tags, not {request[:60]!r}")
            from_tag, to_tag = (self._numbers[tag] for tag in tags)
            source = [*source, from_tag] if self.tag_follows_source else [from_tag, *source]
            start = [to_tag] if self.starts_with_tag else [*start, to_tag]
        elif request:
            source = [request, *source]
        if tag := self.leading_tag(first := str(source[0])):
            source[:1] = [*self._tag_ids(tag), first.removeprefix(tag).lstrip()]
        return source, [*start, *earlier]

    def leading_tag(self, text: str) -> str | None:
        found = TARGET_TAG_FORM.match(text)
        return found[0] if found and found[0] in self.target_tags else None

    def _tag_ids(self, tag: str) -> list[int]:
        """SentencePiece puts a word mark before a piece of its own."""
        pieces = self._original.encode(tag, add_special_tokens=False).tokens
        is_marked = not self._is_converted and tag not in self._added and pieces == [tag]
        return [self._numbers[piece] for piece in ["▁"] * is_marked + pieces]

    def as_text(self, prompt: Prompt) -> str:
        """From which transformers' tokenizer makes the source, with the end token and any language tag."""
        turns = (Turn("user", prompt),) if isinstance(prompt, str) else prompt
        request = [turn.content for turn in turns if turn.role == "system" and not self.tags]
        return " ".join([*request, self.separator.join(turn.content for turn in turns if turn.role == "user")])

    def spelt_out(self, prompt: Prompt) -> list[str]:
        """Both sides, for people to read."""
        sides = self._sides(prompt)
        return [" ".join(own if isinstance(own, str) else self._pieces[own] for own in side) for side in sides]

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        all_sides = list(map(self._sides, prompts))
        parts = (part for source, start in all_sides for part in source + start)
        texts = list(dict.fromkeys(part for part in parts if isinstance(part, str)))
        tokens: dict[str | int, Tokens] = dict(zip(texts, self._encode(texts), strict=True))

        def joined(sides: tuple[list[str | int], list[str | int]]) -> Tokens:
            source, start = ([token for part in side for token in tokens.get(part, [part])] for side in sides)
            return np.array([-len(source), *source, *start], np.int32)

        return list(map(joined, all_sides))

    def encode_answers(self, texts: Sequence[str], cut_off: bool = False) -> list[Tokens]:
        return [own if cut_off and len(own) else np.append(own, np.int32(self._end)) for own in self._encode(texts)]

    def encode_documents(self, texts: Sequence[str]) -> list[Tokens]:
        raise UserError("an encoder-decoder needs a source to read, so it cannot learn plain text by --objective lm")

    def answer_start(self, prompt: Tokens) -> int:
        return len(two_sides(prompt)[1]) - 1

    def positions(self, prompt: Tokens, answer_length: int) -> int:
        return max(-int(prompt[0]), self.answer_start(prompt) + answer_length)

    def decode(self, tokens: Sequence[int]) -> str:
        pieces = [piece for own in tokens if (piece := self._pieces[own]) not in self._controls]
        # Beside a SentencePiece model, an added token swallows the space before it.
        spaced = () if self._is_converted else self._added
        return self._original.decoder.decode([f"▁{piece}" if piece in spaced else piece for piece in pieces])

    def _generation_config(self, target: str | None) -> dict[str, Any]:
        """With the tag of `target`, or else with the one that the base model is given."""
        raw = read_json_object(self.folder / "config.json")
        base = raw | optional_json_object(self.folder / "generation_config.json")
        config: dict[str, Any] = {"decoder_start_token_id": self._start, "eos_token_id": self._end}
        config |= {"pad_token_id": raw.get("pad_token_id"), "max_length": self.shape.max_positions}
        tag_key = "decoder_start_token_id" if self.starts_with_tag else "forced_bos_token_id"
        tag = self._numbers[find_tag(target, self.tags)] if target and self.tags else base.get(tag_key)
        return config | ({tag_key: tag} if self.tags and tag is not None else {})

    def write_files(self, folder: Path, direction: Direction) -> None:
        for name in _FILES:
            if (self.folder / name).is_file():
                shutil.copyfile(self.folder / name, folder / name)
        if self._regained_bytes:
            self._original.save(str(folder / "tokenizer.json"))
        if self._kind == "Nllb" and not self._is_converted:  # transformers 4.57 gives unlisted tags wrong ids
            listed = {piece: self._numbers[piece] for piece in (*self.tags, "<mask>") if piece in self._numbers}
            write_json(path := folder / "added_tokens.json", optional_json_object(path) | listed)
        config = optional_json_object(path := folder / "tokenizer_config.json")
        if self.tags:
            config |= {side: find_tag(own, self.tags).strip("_") for side, own in direction.languages.items()}
        write_json(path, config | {"clean_up_tokenization_spaces": False})
        write_json(folder / "generation_config.json", self._generation_config(direction.tgt_lang))
