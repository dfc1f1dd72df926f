"""The types of prompts and tokens, and what the tokenizers of decoders and encoder-decoders both offer."""

import shutil
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from cplcore.settings import Direction

Tokens = NDArray[np.int32]
_BATCH_SIZE = 1024  # texts tokenised at once: an Encoding is far larger than its ids


class Turn(NamedTuple):
    role: Literal["system", "user", "assistant"]
    content: str


Prompt = str | tuple[Turn, ...]  # one user turn, or a conversation that ends with one


def as_turns(prompt: Prompt) -> tuple[Turn, ...]:
    return (Turn("user", prompt),) if isinstance(prompt, str) else prompt


def as_messages(prompt: Prompt) -> list[dict[str, Any]]:
    return [turn._asdict() for turn in as_turns(prompt)]


# ---- A tokenizer's files, as an adapter may bring them ----

TOKENIZER_FILES = (
    *("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)
TokenizerFiles = tuple[tuple[str, bytes], ...]  # each one's name and contents


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    return tuple((name, (folder / name).read_bytes()) for name in TOKENIZER_FILES if (folder / name).is_file())


def write_tokenizer_files(folder: Path, files: TokenizerFiles) -> None:
    for name, contents in files:
        (folder / name).write_bytes(contents)


class NewTokens(NamedTuple):
    files: TokenizerFiles  # of the tokenizer that has them
    related: dict[int, list[int]]  # for each new id, the ids from whose rows its own row starts


class ModelTokenizer(ABC):
    folder: Path
    stated_target: str | None = None  # the one language that the model was published to write
    stop_ids: set[int]
    known_ids: NDArray[np.int64]
    unknown_id: int | None
    was_misread = False  # whether earlier releases read it differently, so that their runs have other tokens
    extends_generation_prompt = False  # whether we add to the template's, as we do to close a thinking block
    forced_tokens = 0  # how many of a prompt's last tokens transformers generates, and so counts in a beam's length
    _encoder: Tokenizer  # finds no control token in a user's text
    _model_ids: Tokens  # the model's id for each of `_encoder`'s

    @property
    @abstractmethod
    def identity(self) -> str:
        """A hash that changes whenever encoding, decoding or the stop ids could."""

    @abstractmethod
    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        """Return each prompt's tokens, up to where the answer begins."""

    @abstractmethod
    def encode_answers(self, texts: Sequence[str], cut_off: bool = False) -> list[Tokens]:
        """Return each answer's tokens, with the one that ends it unless the answers were cut off."""

    @abstractmethod
    def encode_documents(self, texts: Sequence[str]) -> list[Tokens]:
        """Return each text's tokens as in pretraining."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def write_files(self, folder: Path, direction: Direction) -> None:
        """Write the tokenizer and generation_config.json into the export of a model trained for `direction`."""

    @abstractmethod
    def with_tokens(self, tokens: Mapping[str, str], languages: Sequence[str]) -> NewTokens:
        """Add what the vocabulary lacks of these tokens, each with its file and line, and of these languages' tags."""

    def _as_folder(self, files: TokenizerFiles) -> Path:
        """Put an adapter's files into a folder that lasts as long as this tokenizer."""
        folder = Path(mkdtemp(prefix="adapter-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        write_tokenizer_files(folder, files)
        return folder

    @property
    def target_side(self) -> "ModelTokenizer":
        """The tokenizer of translations, which only in OPUS-MT is another."""
        return self

    def answer_start(self, prompt: Tokens) -> int:
        """Return the position of an answer's first token."""
        return len(prompt)

    def positions(self, prompt: Tokens, answer_length: int) -> int:
        """Count the positions that a model needs for a prompt and its answer."""
        return len(prompt) + answer_length

    def encode_texts(self, texts: Sequence[str]) -> list[Tokens]:
        return [
            self._model_ids[encoding.ids]
            for start in range(0, len(texts), _BATCH_SIZE)
            for encoding in self._encoder.encode_batch_fast(
                texts[start : start + _BATCH_SIZE], add_special_tokens=False
            )
        ]

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Return where in `text` each token starts and ends, in characters."""
        return self._encoder.encode(text, add_special_tokens=False).offsets

    def unknown_characters(self, texts: Sequence[str]) -> str:
        """Return all the characters of these texts that the vocabulary lacks."""
        return "".join(
            text[start:end]
            for text, tokens in zip(texts, self.encode_texts(texts), strict=True)
            if self.unknown_id in tokens
            for token, (start, end) in zip(tokens, self.spans(text), strict=True)
            if token == self.unknown_id
        )

    def tail(self, text: str, count: int) -> str:
        """Return the end of `text` that its last `count` tokens hold, in whole characters."""
        spans = self.spans(text)
        # A character split over two tokens counts as the earlier one's, and so is left out.
        return text if len(spans) <= count else text[spans[-count - 1][1] :]
