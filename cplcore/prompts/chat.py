"""Prompts and answers as token ids, in the model's own chat format."""

import json
import secrets
import shutil
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import regex
from tokenizers import AddedToken, Tokenizer

from cplcore.prompts.chat_files import ChatFiles, put_chat_files, template_in, tokenizer_settings, write_chat_files
from cplcore.prompts.chat_template import ChatTemplate, Frame, plain_template, with_addition
from cplcore.prompts.tokens import ModelTokenizer, Prompt, Tokens
from cplcore.prompts.vocabulary import VOCABULARY_FILES, load_vocabulary, named_tokens
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import digest, file_digest, write_json
from cplcore.runtime.text import optional_json_object
from cplcore.settings import Direction

_NO_WORD = "\ufdd0"  # a non-character, which no token joins to the text after it


def _declared_stops(folder: Path) -> list[int]:
    stops = []
    for path in (folder / "generation_config.json", folder / "config.json"):
        declared = optional_json_object(path).get("eos_token_id")
        if declared is not None:
            stops += declared if isinstance(declared, list) else [declared]
        if not all(isinstance(stop, int) for stop in stops):
            raise UserError(f"{path}: eos_token_id must be a token id or a list of them")
    return stops


class ChatTokenizer(ModelTokenizer):
    """Control tokens come from the template alone: `<|im_end|>` in a user's text is tokenised as text.

    To that end each control token is renamed with a secret prefix, which only the template's text is given.
    Prompts are still tokenised whole, and an answer as the sequel of the generation prompt, so that together they
    have the tokens of the whole conversation.
    """

    def __init__(self, folder: Path, use_template: bool = True, adapters: ChatFiles = ()) -> None:
        """Without `use_template`, or for a model that has none, turns are framed as plain text.

        An adapter's files count if they hold another template, and then with their vocabulary, if they have one.
        """
        self.folder = self._files = folder
        own_template = template_in(folder)
        if use_template and adapters:
            put_chat_files(copy := Path(mkdtemp(prefix="adapter-")), adapters)
            weakref.finalize(self, shutil.rmtree, copy, ignore_errors=True)
            if (template := template_in(copy)) != own_template:
                own_template, self.was_misread = template, True
                self._files = copy if any(name in VOCABULARY_FILES for name, _ in adapters) else folder
        config = tokenizer_settings(self._files)
        self._named, self._original = named_tokens(config), load_vocabulary(self._files, config)
        added = self._original.get_added_tokens_decoder()
        specials = {token.content: number for number, token in added.items() if token.special}
        eos = self._original.token_to_id(self._named.get("eos_token", ""))
        self.unknown_id = self._original.token_to_id(self._named.get("unk_token", "<unk>"))
        declared = _declared_stops(folder)

        # A chat model's eos_token often ends a turn, not a text.
        endings = [specials.get("<|endoftext|>"), specials.get("<|end_of_text|>"), eos, *declared]
        self._end_of_text = next((number for number in endings if number in added), None)
        probe = self._original.encode("a")
        self._begin_of_text = probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []

        self.uses_template = bool(use_template and own_template)
        if use_template and own_template:
            self._template = ChatTemplate(own_template, self._named, folder)
        else:
            begin = self._original.decode(self._begin_of_text, skip_special_tokens=False)
            self._template = ChatTemplate(plain_template(begin, added[self.end_of_text].content), self._named, folder)

        # Qwen3's <think> is not marked special, but its template gives it a meaning. Gemma's line break has none.
        meaningful = self._template.text + (own_template or "")
        controls = specials | {t.content: n for n, t in added.items() if t.content.strip() and t.content in meaningful}
        self._secret = secrets.token_hex(8)
        self._encoder, self._original_ids = self._rename(controls)
        self._control = regex.compile(r"\L<names>", names=list(controls) or [self._secret])
        self._frames: dict[tuple[str, ...], Frame] = {}
        asked = self._frame(("user",))  # a faulty template fails now, before any long work

        addition, self._answer, after = self._template.answer_frame()
        self.template = with_addition(self._template.text, addition)  # gives other programs our prompts
        self._addition = self._disguised(addition)
        self._before_answer = "a" + asked.end + self._addition
        closing = self._control.search(after)
        self.end_of_turn: int = controls[closing[0]] if closing else self.end_of_text if eos is None else eos
        # Llama 2 writes a space between an answer and the end of its turn.
        ending = self._disguised(after[: closing.end()]) if closing else ""
        self._ending = ending if self._finds_controls("a" + ending) else ""
        self._after_answer = after[: closing.start()] if closing else ""
        self.stop_ids = {self.end_of_turn, *declared} | ({eos} - {None})
        self.known_ids = np.unique(list(self._original.get_vocab().values()))

    @property
    def chat_template(self) -> ChatTemplate:
        return self._template

    @property
    def end_of_text(self) -> int:
        if self._end_of_text is None:
            raise UserError(f"{self.folder}: the tokenizer has no eos_token, so nothing can end a text")
        return self._end_of_text

    @cached_property
    def identity(self) -> str:
        """Runs on disk hold it, so it must not follow the release of `tokenizers`, as that library's own dump would."""
        files = [file_digest(path) for name in VOCABULARY_FILES if (path := self._files / name).is_file()]
        added = {n: (t.content, t.special) for n, t in self._original.get_added_tokens_decoder().items()}
        spacing = self._original.encode("a  b").ids  # for what tokenizer_config.json says about word marks
        framing = [self._begin_of_text, self._end_of_text, self.end_of_turn, sorted(self.stop_ids)]
        return digest([files, added, spacing, self.template, self._named, framing])[:16]

    @property
    def extends_generation_prompt(self) -> bool:
        return bool(self._addition)

    def _disguised(self, text: str) -> str:
        return self._control.sub(rf"{self._secret}\g<0>", text)

    def _finds_controls(self, disguised: str) -> bool:
        """One that is marked `normalized` may be found only after a space."""
        tokens = self._encoder.encode(disguised, add_special_tokens=False).tokens
        return sum(self._secret in token for token in tokens) == disguised.count(self._secret)

    def _frame(self, roles: tuple[str, ...]) -> Frame:
        if roles not in self._frames:
            slots, end = self._template.frames(roles)[0]
            frame = Frame([slot._replace(before=self._disguised(slot.before)) for slot in slots], self._disguised(end))
            if not self._finds_controls("".join(slot.before + "a" for slot in frame.slots) + frame.end):
                raise UserError(
                    f"{self.folder}: the tokenizer misses special tokens where the chat template writes them; "
                    'give them "normalized": false in its files'
                )
            self._frames[roles] = frame
        return self._frames[roles]

    def _framed(self, prompt: Prompt) -> str:
        roles, texts = (("user",), (prompt,)) if isinstance(prompt, str) else zip(*prompt, strict=True)
        slots, end = self._frame(roles)
        return "".join(slot.fill(texts) for slot in slots) + end + self._addition

    def _rename(self, controls: dict[str, int]) -> tuple[Tokenizer, Tokens]:
        """A tokenizer with the control tokens renamed, and the table from its ids to the model's."""
        stripped: dict[str, Any] = {"added_tokens": [], "post_processor": None, "truncation": None, "padding": None}
        encoder = Tokenizer.from_str(json.dumps(json.loads(self._original.to_str()) | stripped))
        model_ids = {}
        for number, token in self._original.get_added_tokens_decoder().items():
            name = self._secret + token.content if token.content in controls else token.content
            encoder.add_tokens(
                [AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)]
            )
            model_ids[encoder.token_to_id(name)] = number
        table = np.arange(max(encoder.get_vocab().values()) + 1, dtype=np.int32)
        table[list(model_ids)] = list(model_ids.values())
        return encoder, table

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        """Each prompt inside the chat template, up to where the answer begins."""
        return self.encode_texts([self._framed(prompt) for prompt in prompts])

    def encode_documents(self, texts: Sequence[str]) -> list[Tokens]:
        """Texts as in pretraining: BOS if the tokenizer adds one, the text, and the end-of-text token."""
        begin, end = np.array(self._begin_of_text, np.int32), np.array([self.end_of_text], np.int32)
        return [np.concatenate([begin, tokens, end]) for tokens in self.encode_texts(texts)]

    def _encode_after(self, before: str, texts: Sequence[str]) -> list[Tokens | None]:
        """Each text's tokens where it follows `before`, or None if a token spans the two."""
        (start,) = self.encode_texts([before])
        joined = self.encode_texts([before + text for text in texts])
        return [tokens[len(start) :] if np.array_equal(tokens[: len(start)], start) else None for tokens in joined]

    def _encode_apart(self, text: str) -> Tokens:
        """Without the word-start mark that some tokenizers put before a text."""
        start, word, joined = (tokens.tolist() for tokens in self.encode_texts([_NO_WORD, "a", _NO_WORD + "a"]))
        if start + word == joined:
            return self.encode_texts([text])[0]
        return self.encode_texts([_NO_WORD + text])[0][len(start) :]

    def encode_answers(self, texts: Sequence[str], cut_off: bool = False) -> list[Tokens]:
        """Each answer through its end-of-turn token, unless it was cut off. It never changes its prompt's tokens."""
        texts = [self._answer.fill([text]) + ("" if cut_off else self._ending) for text in texts]
        answers = []
        for text, sequel in zip(texts, self._encode_after(self._before_answer, texts), strict=True):
            tokens = self._encode_apart(text) if sequel is None else sequel
            is_complete = len(tokens) and (cut_off or self._ending)
            answers.append(tokens if is_complete else np.append(tokens, np.int32(self.end_of_turn)))
        return answers

    def decode(self, tokens: Sequence[int]) -> str:
        return self._original.decode(tokens, skip_special_tokens=True).removesuffix(self._after_answer)

    def write_files(self, folder: Path, direction: Direction) -> None:
        # The base model's sampling settings are left behind: translation is decoded greedily.
        write_json(folder / "generation_config.json", {"eos_token_id": sorted(self.stop_ids), "do_sample": False})
        write_chat_files(folder, self._files, self.template)
