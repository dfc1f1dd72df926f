"""Adding tokens to a tokenizer, so that every text still decodes to what it was.

transformers' added tokens are cut out of a text before the rest is tokenised. With SentencePiece that puts spaces
around them, and a byte-level decoder garbles those such as `über`. So wherever an added token would not come back
unchanged, the token becomes a piece of the tokenizer's model.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from cplcore.prompts.vocabulary import NEVER_CHOSEN, WORD_MARK
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import read_lines

_BYTE_LEVEL_SPACE = "Ġ"


def read_tokens(path: Path) -> dict[str, str]:
    """Return a file's tokens, each with its place. In a SentencePiece .vocab file, a tab and a score follow each."""
    lines = enumerate(read_lines(path), 1)
    tokens = {token: f"{path}:{number}" for number, line in lines if (token := line.partition("\t")[0].strip())}
    if not tokens:
        raise UserError(f"{path}: the file holds no token")
    return tokens


class ExtendedVocabulary:
    """A tokenizer as its JSON, numbered by the model's ids. New pieces get the ids after the last."""

    def __init__(self, tokenizer: Tokenizer, ids: Mapping[str, int], controls: Collection[str] = ()) -> None:
        """`ids` gives the model's id for each piece. `controls` become special tokens, if they are none yet."""
        self._original, self._spec, self.ids = tokenizer, json.loads(tokenizer.to_str()), dict(ids)
        self._first_new_id, self._model = max(ids.values()) + 1, self._spec["model"]
        self._is_byte_level = "ByteLevel" in json.dumps(self._spec["decoder"])
        self._added = {token["content"]: token for token in self._spec["added_tokens"] if token["content"] in ids}
        for piece in sorted(ids.keys() & controls - self._added.keys()):
            self._add_whole(piece, special=True)
        self._scores: dict[str, float] = {}
        self._mergeable: dict[str, None] = {}
        self.related: dict[int, list[int]] = {}  # for each new id, the old ids that stood for it

    def _add_whole(self, token: str, special: bool) -> None:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        self._added[token] = {"content": token, **flags, "special": special}

    def _add(self, piece: str, related: Iterable[int]) -> None:
        if piece not in self.ids:
            self.ids[piece] = new_id = self._first_new_id + len(self.related)
            self.related[new_id] = list(related)

    def _old_ids(self, pieces: Iterable[int]) -> list[int]:
        """Turn the original tokenizer's ids into the model's. A word mark beside others says nothing of meaning."""
        known = [piece for piece in map(self._original.id_to_token, pieces) if piece in self.ids]
        meaningful = [piece for piece in known if piece not in (WORD_MARK, _BYTE_LEVEL_SPACE)]
        return [self.ids[piece] for piece in meaningful or known] or [min(self.ids.values())]

    def add_control(self, token: str, related: Iterable[str]) -> None:
        self._add(token, (self.ids[piece] for piece in related))
        self._add_whole(token, special=True)

    def as_pieces(self, tokens: Iterable[str]) -> None:
        """Let a unigram model find these tokens itself, as SentencePiece does its user-defined pieces."""
        for token in tokens:
            self._added.pop(token, None)
            self._scores[token] = 0.0

    def _forms(self, token: str, where: str) -> list[str]:
        """Return a token as the model's pieces spell it: inside a word, and at a word's start."""
        normalizer, pre_tokenizer = self._original.normalizer, self._original.pre_tokenizer
        text = token.removeprefix(WORD_MARK)
        text = normalizer.normalize_str(text) if normalizer else text
        words = [word for word, _ in pre_tokenizer.pre_tokenize_str(text)] if pre_tokenizer else [text]
        mark = _BYTE_LEVEL_SPACE if self._is_byte_level else WORD_MARK
        words = " ".join(words).replace(mark, " ").split()
        if len(words) > 1 and len(token) > 1:  # one character, such as a ligature, may be normalised into several
            raise UserError(
                f"{where}: this model's tokenizer reads {token!r} as several words, so it cannot be one token"
            )
        return [start + word for word in words for start in ([mark] if token.startswith(WORD_MARK) else ["", mark])]

    def add_tokens(self, tokens: Mapping[str, str]) -> None:
        """Add the tokens that the vocabulary lacks. Each comes with its file and line."""
        pieces = []
        for token, where in tokens.items():
            old_ids = self._original.encode(token, add_special_tokens=False).ids
            if self._is_byte_level and WORD_MARK not in token and self._original.decoder.decode([token]) == token:
                if len(old_ids) > 1:
                    self._add(token, self._old_ids(old_ids))
                    self._add_whole(token, special=False)
            elif token not in self._added and not self.ids.keys() & (forms := self._forms(token, where)):
                pieces += forms
        if pieces and self._model["type"] == "BPE":  # it builds a piece by joining two others, from the characters up
            self._add_pieces(character for piece in pieces for character in piece)
            model = self.tokenizer().model
            pieces = [joined for piece in pieces for joined in accumulate(part.value for part in model.tokenize(piece))]
            self._mergeable |= dict.fromkeys(pieces)
        self._add_pieces(pieces)

    def _add_pieces(self, pieces: Iterable[str]) -> None:
        for piece in pieces:
            self._add(piece, self._old_ids(part.id for part in self._original.model.tokenize(piece)))

    @property
    def new_pieces(self) -> list[str]:
        return [piece for piece, token_id in self.ids.items() if token_id in self.related]

    @property
    def best_score(self) -> float:
        """The unigram score of a new piece, with which it beats any two others. Special pieces have 0."""
        return max(score for _, score in self._model["vocab"] if score < 0) if self._model["type"] == "Unigram" else 0.0

    def tokenizer(self) -> Tokenizer:
        model, ids = dict(self._model), self.ids
        if model["type"] == "Unigram":
            scores = dict(model["vocab"]) | dict.fromkeys(self.new_pieces, self.best_score) | self._scores
            by_id = {token_id: piece for piece, token_id in ids.items()}
            pieces = (by_id.get(token_id, f"<unused_{token_id}>") for token_id in range(max(by_id) + 1))
            model["unk_id"] = ids[model["vocab"][model["unk_id"]][0]]
            model["vocab"] = [[piece, scores.get(piece, NEVER_CHOSEN)] for piece in pieces]
        else:
            halves = ((piece[:cut], piece[cut:]) for piece in self._mergeable for cut in range(1, len(piece)))
            merges = dict.fromkeys([*map(tuple, model["merges"]), *halves])  # the new ones come last
            model["merges"] = [(left, right) for left, right in merges if ids.keys() >= {left, right, left + right}]
            model["vocab"] = ids
        added: list[dict[str, Any]] = [token | {"id": ids[content]} for content, token in self._added.items()]
        spec = self._spec | {"model": model, "added_tokens": sorted(added, key=lambda token: token["id"])}
        return Tokenizer.from_str(json.dumps(spec))


def extended_files(tokenizer: Tokenizer, config: dict[str, Any]) -> dict[str, bytes]:
    """Return the two files of an extended tokenizer. They stand for all of the original's, which would be stale."""
    added: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
    listed = {str(token_id): token.__getstate__() for token_id, token in sorted(added.items())}
    config_json = json.dumps(config | {"added_tokens_decoder": listed}, indent=2)
    return {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": config_json.encode()}
