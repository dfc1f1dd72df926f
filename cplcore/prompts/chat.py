"""A decoder-only model's tokenizer: prompts and answers as token ids, in the model's chat format."""

import json
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import regex
from tokenizers import AddedToken, Tokenizer

from cplcore.prompts.chat_template import (
    ChatTemplate,
    Frame,
    plain_template,
    read_chat_template,
    takes_languages,
    with_addition,
    with_fixed_defaults,
)
from cplcore.prompts.new_tokens import ExtendedVocabulary, extended_files
from cplcore.prompts.tokens import (
    ModelTokenizer,
    NewTokens,
    Prompt,
    TokenizerFiles,
    Tokens,
    as_turns,
    read_tokenizer_files,
    write_tokenizer_files,
)
from cplcore.prompts.vocabulary import VOCABULARY_FILES, load_vocabulary, named_tokens, read_tokenizer_config
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import digest, file_digest, write_json
from cplcore.runtime.text import optional_json_object
from cplcore.settings import Direction

_NON_CHARACTER = "\ufdd0"  # no token joins it to the text after it
_PLAIN_TEXT = regex.compile(r"[\w\s.,;:!?'-]*")


def _declared_stop_ids(folder: Path) -> list[int]:
    stops = []
    for path in (folder / "generation_config.json", folder / "config.json"):
        declared = optional_json_object(path).get("eos_token_id")
        if declared is not None:
            stops += declared if isinstance(declared, list) else [declared]
        if not all(isinstance(stop, int) for stop in stops):
            raise UserError(f"{path}: eos_token_id must be a token id or a list of them")
    return stops


class ChatTokenizer(ModelTokenizer):
    """A tokenizer whose control tokens come from the template alone: `<|im_end|>` in a user's text stays text.

    To that end, each control token is renamed with a secret prefix, which only the template's text is given.
    A prompt is still tokenised whole, and an answer as the continuation of the generation prompt, so that together they
    have the tokens of the whole conversation.
    """

    def __init__(
        self, folder: Path, use_template: bool = True, adapter_files: TokenizerFiles = (), has_new_tokens: bool = False
    ) -> None:
        """Without `use_template`, or for a model that has none, turns are framed as plain text.

        If an adapter's files hold another template, that is used. So is their vocabulary then, or with new tokens.
        """
        self.folder = self._vocabulary_folder = folder
        template = self._stored_template = read_chat_template(folder)
        if adapter_files:
            adapter_folder = self._as_folder(adapter_files)
            self._stored_template = read_chat_template(adapter_folder) or template
            if use_template and self._stored_template != template:
                template, self.was_misread = self._stored_template, True
            if (self.was_misread or has_new_tokens) and any(name in VOCABULARY_FILES for name, _ in adapter_files):
                self._vocabulary_folder = adapter_folder

        # The vocabulary, and the tokens that begin and end a text.
        config = read_tokenizer_config(self._vocabulary_folder)
        self._named_tokens, self._original = named_tokens(config), load_vocabulary(self._vocabulary_folder, config)
        self.known_ids = np.unique(list(self._original.get_vocab().values()))
        self.unknown_id = self._original.token_to_id(self._named_tokens.get("unk_token", "<unk>"))
        added = self._original.get_added_tokens_decoder()
        specials = {token.content: token_id for token_id, token in added.items() if token.special}
        eos = self._original.token_to_id(self._named_tokens.get("eos_token", ""))
        declared_stops = _declared_stop_ids(folder)
        # A chat model's eos_token often ends a turn, not a text.
        endings = [specials.get("<|endoftext|>"), specials.get("<|end_of_text|>"), eos, *declared_stops]
        self._end_of_text = next((token_id for token_id in endings if token_id in added), None)
        probe = self._original.encode("a")
        self._begin_of_text = probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []

        self.uses_template = bool(use_template and template)
        if use_template and template:
            self.chat_template = ChatTemplate(template, self._named_tokens, folder)
        else:
            begin = self._original.decode(self._begin_of_text, skip_special_tokens=False)
            plain = plain_template(begin, added[self.end_of_text].content)
            self.chat_template = ChatTemplate(plain, self._named_tokens, folder)

        # Qwen3's <think> is not marked special, but its template gives it a meaning. A line break or a word has none.
        templates = self.chat_template.text + (template or "")
        markup = {t.content: n for n, t in added.items() if not _PLAIN_TEXT.fullmatch(t.content)}
        controls = specials | {content: token_id for content, token_id in markup.items() if content in templates}
        self._secret = secrets.token_hex(8)
        self._encoder, self._model_ids = self._rename_controls(controls)
        self._control_pattern = regex.compile(r"\L<names>", names=list(controls) or [self._secret])

        # What the template writes before and after an answer. A faulty one fails here, before any long work.
        self._frames: dict[tuple[str, ...], Frame] = {}
        generation_prompt = self._frame(("user",)).end
        addition, self._answer, after = self.chat_template.answer_frame()
        self.template = with_addition(self.chat_template.text, addition)  # gives other programs our prompts
        self.takes_languages = takes_languages(self.template)
        self.extends_generation_prompt = bool(addition)
        self._addition = self._mark_controls(addition)
        self._before_answer = "a" + generation_prompt + self._addition
        self._after_answer = self._turn_ending = ""  # the template's text before its end-of-turn token, and through it
        if closing := self._control_pattern.search(after):
            self.end_of_turn: int = controls[closing[0]]
            self._after_answer = after[: closing.start()]  # Llama 2 writes a space there
            ending = self._mark_controls(after[: closing.end()])
            if self._finds_controls("a" + ending):
                self._turn_ending = ending
        else:
            self.end_of_turn = self.end_of_text if eos is None else eos
        self.stop_ids = {self.end_of_turn, *declared_stops} | ({eos} - {None})

    @property
    def end_of_text(self) -> int:
        if self._end_of_text is None:
            raise UserError(f"{self.folder}: the tokenizer has no eos_token, so nothing can end a text")
        return self._end_of_text

    @cached_property
    def identity(self) -> str:
        """Stored runs hold this hash. It avoids the dump of `tokenizers`, which changes with that library's release."""
        paths = (self._vocabulary_folder / name for name in VOCABULARY_FILES)
        files = [file_digest(path) for path in paths if path.is_file()]
        added = {n: (t.content, t.special) for n, t in self._original.get_added_tokens_decoder().items()}
        spacing = self._original.encode("a  b").ids  # for what tokenizer_config.json says about word marks
        framing = [self._begin_of_text, self._end_of_text, self.end_of_turn, sorted(self.stop_ids)]
        return digest([files, added, spacing, self.template, self._named_tokens, framing])[:16]

    # ---- Control tokens ----

    def _rename_controls(self, controls: dict[str, int]) -> tuple[Tokenizer, Tokens]:
        """Return a tokenizer whose control tokens have the secret prefix, and the model's id for each of its ids."""
        stripped: dict[str, Any] = {"added_tokens": [], "post_processor": None, "truncation": None, "padding": None}
        encoder = Tokenizer.from_str(json.dumps(json.loads(self._original.to_str()) | stripped))
        model_ids = {}
        for token_id, token in self._original.get_added_tokens_decoder().items():
            name = self._secret + token.content if token.content in controls else token.content
            encoder.add_tokens(
                [AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)]
            )
            model_ids[encoder.token_to_id(name)] = token_id
        table = np.arange(max(encoder.get_vocab().values()) + 1, dtype=np.int32)
        table[list(model_ids)] = list(model_ids.values())
        return encoder, table

    def _mark_controls(self, text: str) -> str:
        """Put the secret prefix before each control token in the template's text."""
        return self._control_pattern.sub(rf"{self._secret}\g<0>", text)

    def _finds_controls(self, marked: str) -> bool:
        """Tell whether every marked control token is found. One that is `normalized` may need a space before it."""
        tokens = self._encoder.encode(marked, add_special_tokens=False).tokens
        return sum(self._secret in token for token in tokens) == marked.count(self._secret)

    def _frame(self, roles: tuple[str, ...]) -> Frame:
        """Return the template's frame for these roles, with its control tokens marked."""
        if roles not in self._frames:
            placeholders, end = self.chat_template.frames(roles)[0]
            marked = [
                placeholder._replace(before=self._mark_controls(placeholder.before)) for placeholder in placeholders
            ]
            frame = Frame(marked, self._mark_controls(end))
            if not self._finds_controls("".join(placeholder.before + "a" for placeholder in marked) + frame.end):
                raise UserError(
                    f"{self.folder}: the tokenizer misses special tokens where the chat template writes them; "
                    'give them "normalized": false in its files'
                )
            self._frames[roles] = frame
        return self._frames[roles]

    # ---- Encoding and decoding ----

    def _apply_template(self, prompt: Prompt) -> str:
        roles, texts = zip(*as_turns(prompt), strict=True)
        placeholders, end = self._frame(roles)
        return "".join(placeholder.fill(texts) for placeholder in placeholders) + end + self._addition

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        return self.encode_texts([self._apply_template(prompt) for prompt in prompts])

    def encode_documents(self, texts: Sequence[str]) -> list[Tokens]:
        """Return, for each text, BOS if the tokenizer adds one, the text's tokens, and the end-of-text token."""
        begin, end = np.array(self._begin_of_text, np.int32), np.array([self.end_of_text], np.int32)
        return [np.concatenate([begin, tokens, end]) for tokens in self.encode_texts(texts)]

    def encode_answers(self, texts: Sequence[str], cut_off: bool = False) -> list[Tokens]:
        """Tokenise each answer as it follows the generation prompt, but never change the prompt's tokens."""
        texts = [self._answer.fill([text]) + ("" if cut_off else self._turn_ending) for text in texts]
        (start,) = self.encode_texts([self._before_answer])
        answers = []
        for text, joined in zip(texts, self.encode_texts([self._before_answer + text for text in texts]), strict=True):
            keeps_prompt = np.array_equal(joined[: len(start)], start)  # no token spans the two
            tokens = joined[len(start) :] if keeps_prompt else self._encode_without_word_mark(text)
            is_complete = len(tokens) and (cut_off or self._turn_ending)
            answers.append(tokens if is_complete else np.append(tokens, np.int32(self.end_of_turn)))
        return answers

    def _encode_without_word_mark(self, text: str) -> Tokens:
        """Tokenise a text without the word-start mark that some tokenizers put before it."""
        probes = [_NON_CHARACTER, "a", _NON_CHARACTER + "a"]
        start, word, joined = (tokens.tolist() for tokens in self.encode_texts(probes))
        if start + word == joined:
            return self.encode_texts([text])[0]
        return self.encode_texts([_NON_CHARACTER + text])[0][len(start) :]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._original.decode(tokens, skip_special_tokens=True).removesuffix(self._after_answer)

    # ---- New tokens, and export ----

    def with_tokens(self, tokens: Mapping[str, str], languages: Sequence[str]) -> NewTokens:
        if languages:
            raise UserError("a decoder-only model has no language tags to add; for a new script, see --add-tokens")
        vocabulary = ExtendedVocabulary(self._original, self._original.get_vocab())
        vocabulary.add_tokens(tokens)
        config = read_tokenizer_config(self._vocabulary_folder) | {"chat_template": self._stored_template}
        config = _portable_tokenizer_config(config | {"tokenizer_class": "TokenizersBackend"}, self._vocabulary_folder)
        files = extended_files(
            vocabulary.tokenizer(), {key: value for key, value in config.items() if value is not None}
        )
        return NewTokens(tuple(files.items()), vocabulary.related)

    def write_files(self, folder: Path, direction: Direction) -> None:
        # The base model's sampling settings are left behind: translation is decoded greedily.
        write_json(folder / "generation_config.json", {"eos_token_id": sorted(self.stop_ids), "do_sample": False})
        write_tokenizer_files(folder, read_tokenizer_files(self._vocabulary_folder))
        config = optional_json_object(folder / "tokenizer_config.json")
        if not (self._vocabulary_folder / "tokenizer.json").is_file():  # transformers needs more packages to convert
            load_vocabulary(self._vocabulary_folder, config).save(str(folder / "tokenizer.json"))
        # The template goes in both places, since older programs look only in the config.
        config["chat_template"] = with_fixed_defaults(self.template)
        (folder / "chat_template.jinja").write_text(config["chat_template"], encoding="utf-8")
        write_json(folder / "tokenizer_config.json", _portable_tokenizer_config(config, folder))


def _portable_tokenizer_config(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Rewrite a config of transformers 5 so that transformers 4 reads it too."""
    portable = dict(config)
    if isinstance(config.get("extra_special_tokens"), list):
        listed = [*(config.get("additional_special_tokens") or ()), *config["extra_special_tokens"]]
        named = portable.pop("model_specific_special_tokens", {})
        portable |= {"additional_special_tokens": listed, "extra_special_tokens": named}
    if portable.pop("backend", None) or config.get("tokenizer_class") == "TokenizersBackend":
        # This class takes tokenizer.json as it is. Llama's would look for a tokenizer.model, which 5 does not write.
        prefixed = getattr(load_vocabulary(folder, config).pre_tokenizer, "add_prefix_space", False)
        portable |= {"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": prefixed}
        portable.setdefault("model_input_names", ["input_ids", "attention_mask"])
    return portable
