"""What any kind of model's tokenizer offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from cplcore.settings import Direction

Tokens = NDArray[np.int32]
_BATCH = 1024  # texts tokenised at once: an Encoding is far larger than its ids


class Turn(NamedTuple):
    role: Literal["system", "user", "assistant"]
    content: str


Prompt = str | tuple[Turn, ...]  # one user turn, or a conversation that ends with one


def as_messages(prompt: Prompt) -> list[dict[str, Any]]:
    return [turn._asdict() for turn in ((Turn("user", prompt),) if isinstance(prompt, str) else prompt)]


class ModelTokenizer(ABC):
    folder: Path
    stop_ids: set[int]
    known_ids: NDArray[np.int64]
    unknown_id: int | None
    was_misread = False  # by earlier releases, whose stored runs therefore have other tokens
    forced_tokens = 0  # at a prompt's end, which transformers generates, and so counts in a beam's length
    _encoder: Tokenizer  # finds no control token in a user's text
    _original_ids: Tokens  # from its ids to the model's

    @property
    @abstractmethod
    def identity(self) -> str:
        """Changes whenever the tokens of a text, the text of tokens or the stop ids could."""

    @abstractmethod
    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        """Each prompt up to where the answer begins."""

    @abstractmethod
    def encode_answers(self, texts: Sequence[str], cut_off: bool = False) -> list[Tokens]:
        """Each answer through the token that ends it, unless it was cut off."""

    @abstractmethod
    def encode_documents(self, texts: Sequence[str]) -> list[Tokens]:
        """Texts as in pretraining."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def write_files(self, folder: Path, direction: Direction) -> None:
        """Into an export, with its generation_config.json. `direction` has the languages that it was trained for."""

    def answer_start(self, prompt: Tokens) -> int:
        """The position of an answer's first token."""
        return len(prompt)

    def positions(self, prompt: Tokens, answer_length: int) -> int:
        """That a model must have for a prompt and its answer."""
        return len(prompt) + answer_length

    @property
    def extends_generation_prompt(self) -> bool:
        """Whether our prompts go on past the template's, as where that leaves a thought open."""
        return False

    def encode_texts(self, texts: Sequence[str]) -> list[Tokens]:
        return [
            self._original_ids[encoding.ids]
            for start in range(0, len(texts), _BATCH)
            for encoding in self._encoder.encode_batch_fast(texts[start : start + _BATCH], add_special_tokens=False)
        ]

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where in `text` each of its tokens starts and ends, in characters."""
        return self._encoder.encode(text, add_special_tokens=False).offsets

    def unknown_characters(self, texts: Sequence[str]) -> str:
        """All that these texts hold, and that the vocabulary cannot spell."""
        found = zip(texts, self.encode_texts(texts), strict=True)
        return "".join(
            text[start:end]
            for text, tokens in found
            if self.unknown_id in tokens
            for token, (start, end) in zip(tokens, self.spans(text), strict=True)
            if token == self.unknown_id
        )

    def tail(self, text: str, count: int) -> str:
        """The end of `text` that its last `count` tokens hold, in whole characters."""
        spans = self.spans(text)
        # A character split over two tokens counts as the earlier one's, and so is left out.
        return text if len(spans) <= count else text[spans[-count - 1][1] :]
