"""An encoder-decoder's prompts: `Seq2SeqPrompter` writes them as turns, and `Seq2SeqTokenizer` makes those into ids.

    system      the two language tags, or for a model without tags, the task prefix before the source
    user        the parts of the encoder's input: the source and its context, which a separator joins
    assistant   earlier translations, with which the decoder's prefix ends

The one tag of MADLAD-400 and of OPUS-MT is part of the text, and counts only at its start.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from tokenizers.processors import TemplateProcessing

from cplcore.corpus.corpus import Corpus, Sentence
from cplcore.corpus.languages import TAG_FORM, TARGET_TAG_FORM, name_or_code, same_language
from cplcore.method import Condition
from cplcore.model.adapter import AdapterMetadata
from cplcore.prompts.new_tokens import ExtendedVocabulary, extended_files
from cplcore.prompts.prompt_file import Wording
from cplcore.prompts.prompter import NO_DIRECTION, Prompter, as_code
from cplcore.prompts.tokens import (
    ModelTokenizer,
    NewTokens,
    Prompt,
    TokenizerFiles,
    Tokens,
    Turn,
    as_turns,
    read_tokenizer_files,
    write_tokenizer_files,
)
from cplcore.prompts.vocabulary import named_tokens
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import digest, file_digest, write_json
from cplcore.runtime.text import optional_json_object, read_json_object
from cplcore.seq2seq.config import EncoderDecoderConfig
from cplcore.seq2seq.vocabulary import (
    CONTROL_FORM,
    PIECE_FILES,
    Vocabulary,
    find_tag,
    hide_control_tokens,
    read_vocabulary,
    related_tags,
    tag_like,
)
from cplcore.settings import ConditionSettings, Direction, PromptSettings

_VOCABULARY_FILES = *PIECE_FILES, "source.spm", "target.spm", "vocab.json"
_TAG_ADDING_CLASSES = "MBart", "MBart50", "M2M100", "Nllb"
_DEFAULT_CLASSES = {"mbart": "MBart", "m2m_100": "M2M100"}
_Part = str | int  # a text, or the id of a control token

_BARE_WORDING = Wording(sent="{src}", ctx="{context} {src}", separator=" ")  # only its fields and separator count
_T5_PREFIX = "translate {src_lang} to {tgt_lang}:"
_TURN_OVERHEAD = 2  # a turn has at most one token for each byte, plus a word mark and a separator
_TARGET_OVERHEAD = 4  # tokens: the start, a tag, a separator and the end
_TAGS_ADVICE = "give `cpl init` a corpus with all the directions"
_SHORTENED = "context is shortened wherever a prompt would exceed the model's %d positions, first in sentence %s"


def split_prompt(prompt: Tokens) -> tuple[Tokens, Tokens]:
    """Return a prompt's source and its decoder prefix. The prompt is [-len(source), *source, *prefix]."""
    return prompt[1 : 1 - prompt[0]], prompt[1 - prompt[0] :]


class Seq2SeqTokenizer(ModelTokenizer):
    def __init__(self, folder: Path, model_config: EncoderDecoderConfig, adapter_files: TokenizerFiles = ()) -> None:
        """`adapter_files` are those of an adapter with new tokens."""
        self.folder, self.model_config = folder, model_config
        has_vocabulary = any(name in _VOCABULARY_FILES for name, _ in adapter_files)
        self._vocabulary_folder = self._as_folder(adapter_files) if has_vocabulary else folder
        raw = read_json_object(folder / "config.json")
        stated = optional_json_object(self._vocabulary_folder / "tokenizer_config.json")
        config = self._config = optional_json_object(self._vocabulary_folder / "special_tokens_map.json") | stated
        default_class = _DEFAULT_CLASSES.get(raw["model_type"], "")
        full_name = config.get("tokenizer_class") or raw.get("tokenizer_class") or default_class
        self._class_name = str(full_name).partition("Tokenizer")[0]
        self._has_tokenizer_json = (self._vocabulary_folder / "tokenizer.json").is_file()
        self._original, self._ids, self._added, self._restored_bytes = self._read_vocabulary()
        self._pieces = {token_id: piece for piece, token_id in self._ids.items()}
        self.known_ids = np.unique(list(self._pieces))

        named = {"eos_token": "</s>", "unk_token": "<unk>"} | named_tokens(config)
        self.separator = named.get("sep_token", named["eos_token"])
        if missing := {named["eos_token"], named["unk_token"], self.separator} - self._ids.keys():
            raise UserError(f"{folder}: the tokenizer lacks its token {min(missing)}")
        self._eos_id, self.unknown_id = self._ids[named["eos_token"]], self._ids[named["unk_token"]]
        self.stop_ids = {self._eos_id}

        # How the model is told the direction: by a tag for each language, by one for the target, or in T5's words.
        is_t5 = model_config.like_t5
        self.tags = () if is_t5 else tuple(sorted(filter(TAG_FORM.fullmatch, self._ids)))
        self.target_tags = tuple(sorted(filter(TARGET_TAG_FORM.fullmatch, self._ids))) if not self.tags else ()
        if default_class and not self.tags:
            raise UserError(f"{folder}: the tokenizer's files name no language tags")
        # A model that cannot be told has only the direction that it was made for.
        self.only_direction = (
            Direction() if self.tags or self.target_tags or is_t5 else AdapterMetadata.read(folder).direction
        )
        self._starts_with_tag = self._class_name == "MBart"  # the target tag replaces the decoder's start token
        self._tag_follows_source = self._starts_with_tag or bool(config.get("legacy_behaviour"))
        self.forced_tokens = 1 if self.tags and not self._starts_with_tag else 0
        self._start_id = self._eos_id if model_config.start_token is None else model_config.start_token
        if self._start_id >= model_config.vocab_size:
            raise UserError(f"{folder / 'config.json'}: decoder_start_token_id is not below vocab_size")

        added = self._original.get_added_tokens_decoder().values()
        self._controls = {token.content for token in added if token.special}
        self._controls |= {*self.tags, *self.target_tags, *named.values(), *filter(CONTROL_FORM.fullmatch, self._ids)}
        self._encoder = hide_control_tokens(self._controls, self._original)
        pieces = map(self._original.id_to_token, range(max(self._original.get_vocab().values()) + 1))
        self._model_ids = np.array([self._ids.get(piece, self.unknown_id) for piece in pieces], np.int32)

        self.was_misread = bool(self._added or self._restored_bytes or self.target_tags)
        self._clean_up = bool(config.get("clean_up_tokenization_spaces"))  # ignored, but part of stored identities
        self._has_warned = False

    def _read_vocabulary(self) -> Vocabulary:
        return read_vocabulary(self._vocabulary_folder, self._config, self._class_name)

    @cached_property
    def identity(self) -> str:
        files = [file_digest(path) for name in _VOCABULARY_FILES if (path := self._vocabulary_folder / name).is_file()]
        controls = {piece: self._ids.get(piece) for piece in sorted(self._controls)}
        layout = self._starts_with_tag, self._tag_follows_source, self._start_id, self._eos_id, self.separator
        parts = [files, controls, layout, self._clean_up]
        return digest([*parts, self._added] if self.was_misread else parts)[:16]

    # ---- Encoding and decoding ----

    def _encode(self, texts: Sequence[str], side: ModelTokenizer) -> list[Tokens]:
        """Tokenise texts, and warn of the first character that the vocabulary lacks."""
        encoded = side.encode_texts(texts)
        for text, tokens in zip(texts, encoded, strict=True):
            if not self._has_warned and self.unknown_id in tokens:
                start, end = side.spans(text)[tokens.tolist().index(self.unknown_id)]
                log.warning(
                    "the model reads what its vocabulary lacks as <unk>, such as %r in %r", text[start:end], text[:60]
                )
                self._has_warned = True
        return encoded

    def _lay_out(self, prompt: Prompt) -> tuple[list[_Part], list[_Part]]:
        """Return the source and the decoder prefix, with their texts not yet tokenised."""
        turns, separator = as_turns(prompt), self._ids[self.separator]
        source: list[_Part] = []
        translations: list[_Part] = []
        for role, text in turns:
            if role != "system":
                (source if role == "user" else translations).extend((text, separator))
        source[-1], start = self._eos_id, [self._start_id]
        system = turns[0].content if turns[0].role == "system" else ""
        if self.tags:
            if len(tags := system.split()) != 2 or not set(tags) <= set(self.tags):
                raise UserError(f"this model's system turn is two of its language tags, not {system[:60]!r}")
            source_tag, target_tag = (self._ids[tag] for tag in tags)
            source = [*source, source_tag] if self._tag_follows_source else [source_tag, *source]
            start = [target_tag] if self._starts_with_tag else [*start, target_tag]
        elif system:
            source = [system, *source]
        first = str(source[0])
        if tag := self.leading_tag(first):
            source[:1] = [*self._target_tag_ids(tag), first.removeprefix(tag).lstrip()]
        return source, [*start, *translations]

    def leading_tag(self, text: str) -> str | None:
        """Return the target tag with which a text begins, if it has one."""
        match = TARGET_TAG_FORM.match(text)
        return match[0] if match and match[0] in self.target_tags else None

    def _target_tag_ids(self, tag: str) -> list[int]:
        pieces = self._original.encode(tag, add_special_tokens=False).tokens
        if not self._has_tokenizer_json and tag not in self._added and pieces == [tag]:
            pieces = ["▁", tag]  # SentencePiece puts a word mark before a user-defined piece
        return [self._ids[piece] for piece in pieces]

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        layouts = list(map(self._lay_out, prompts))

        def encode(sequences: list[list[_Part]], side: ModelTokenizer) -> list[list[int]]:
            texts = list(dict.fromkeys(part for parts in sequences for part in parts if isinstance(part, str)))
            tokens: dict[_Part, Any] = dict(zip(texts, self._encode(texts, side), strict=True))
            return [[token for part in parts for token in tokens.get(part, [part])] for parts in sequences]

        sources = encode([source for source, _ in layouts], self)
        prefixes = encode([prefix for _, prefix in layouts], self.target_side)
        return [
            np.array([-len(source), *source, *prefix], np.int32)
            for source, prefix in zip(sources, prefixes, strict=True)
        ]

    def encode_answers(self, texts: Sequence[str], cut_off: bool = False) -> list[Tokens]:
        eos = np.int32(self._eos_id)
        return [
            tokens if cut_off and len(tokens) else np.append(tokens, eos)
            for tokens in self._encode(texts, self.target_side)
        ]

    def encode_documents(self, texts: Sequence[str]) -> list[Tokens]:
        raise UserError("an encoder-decoder needs a source to read, so it cannot learn plain text by --objective lm")

    def answer_start(self, prompt: Tokens) -> int:
        return len(split_prompt(prompt)[1]) - 1

    def positions(self, prompt: Tokens, answer_length: int) -> int:
        return max(-int(prompt[0]), self.answer_start(prompt) + answer_length)

    def decode(self, tokens: Sequence[int]) -> str:
        pieces = [piece for token in tokens if (piece := self._pieces[token]) not in self._controls]
        # Beside a SentencePiece model, an added token swallows the space before it.
        spaced = () if self._has_tokenizer_json else self._added
        return self._original.decoder.decode([f"▁{piece}" if piece in spaced else piece for piece in pieces])

    # ---- New tokens ----

    def _add_languages(self, vocabulary: ExtendedVocabulary, languages: Sequence[str]) -> None:
        """Add the tag of each `LANGUAGE` or `LANGUAGE=RELATED`."""
        tags = self.tags or self.target_tags
        if languages and not tags:
            raise UserError("this model has no language tags to add to; for a new script, see --add-tokens")
        for language in languages:
            spelling, _, relative = language.partition("=")
            if (tag := tag_like(spelling, tags)) not in vocabulary.ids:
                related = [find_tag(relative, tags)] if relative else related_tags(spelling, tags)
                vocabulary.add_control(tag, related)
                start = related[0] if len(related) == 1 else f"the mean of {len(related)} tags"
                log.info("the new tag %s starts from %s", tag, start)

    def with_tokens(self, tokens: Mapping[str, str], languages: Sequence[str]) -> NewTokens:
        vocabulary = ExtendedVocabulary(self._original, self._ids, self._controls)
        self._add_languages(vocabulary, languages)
        if self.target_tags and len(self._target_tag_ids(self.target_tags[0])) > 1:  # MADLAD-400's follow a word mark
            vocabulary.as_pieces(filter(TARGET_TAG_FORM.fullmatch, vocabulary.ids))
        vocabulary.add_tokens(tokens)
        tokenizer, eos = vocabulary.tokenizer(), self._pieces[self._eos_id]
        if not self._has_tokenizer_json:
            tokenizer.post_processor = TemplateProcessing(["$A", eos], special_tokens=[(eos, self._eos_id)])
        # T5's and M2M-100's classes may look for a SentencePiece model. mBART's and NLLB's stay, to add the tags.
        keeps_class = self._class_name in _TAG_ADDING_CLASSES and self._class_name != "M2M100"
        named = {"eos_token": eos} | {
            f"{name}_token": f"<{name}>" for name in ("unk", "pad") if f"<{name}>" in self._ids
        }
        config = named | self._config | {"model_input_names": ["input_ids", "attention_mask"]}
        config["tokenizer_class"] = f"{self._class_name}Tokenizer" if keeps_class else "PreTrainedTokenizerFast"
        return NewTokens(tuple(extended_files(tokenizer, config).items()), vocabulary.related)

    # ---- Export ----

    def as_text(self, prompt: Prompt) -> str:
        """Return the text from which transformers' tokenizer makes the source, with the end token and any tag."""
        turns = as_turns(prompt)
        system = [turn.content for turn in turns if turn.role == "system"]
        if self.tags:
            system = [] if self._class_name in _TAG_ADDING_CLASSES else system[0].split()[:1]
        return " ".join([*system, self.separator.join(turn.content for turn in turns if turn.role == "user")])

    def spell_out(self, prompt: Prompt) -> list[str]:
        """Return the source and the decoder prefix, for people to read."""
        sides = self._lay_out(prompt)
        return [" ".join(part if isinstance(part, str) else self._pieces[part] for part in side) for side in sides]

    def _generation_config(self, target: str | None) -> dict[str, Any]:
        """Return an export's generation config. It forces the tag of `target`, or else the base model's."""
        raw = read_json_object(self.folder / "config.json")
        base = raw | optional_json_object(self.folder / "generation_config.json")
        config: dict[str, Any] = {"decoder_start_token_id": self._start_id, "eos_token_id": self._eos_id}
        config |= {"pad_token_id": raw.get("pad_token_id"), "max_length": self.model_config.max_positions}
        tag_key = "decoder_start_token_id" if self._starts_with_tag else "forced_bos_token_id"
        tag = self._ids[find_tag(target, self.tags)] if target and self.tags else base.get(tag_key)
        return config | ({tag_key: tag} if self.tags and tag is not None else {})

    def write_files(self, folder: Path, direction: Direction) -> None:
        write_tokenizer_files(folder, read_tokenizer_files(self._vocabulary_folder))
        if self._restored_bytes:
            self._original.save(str(folder / "tokenizer.json"))
        # transformers 4.57 gives wrong ids to the tags that NLLB's files do not list.
        if self._class_name == "Nllb" and not self._has_tokenizer_json:
            listed = {piece: self._ids[piece] for piece in (*self.tags, "<mask>") if piece in self._ids}
            write_json(folder / "added_tokens.json", optional_json_object(folder / "added_tokens.json") | listed)
        config = optional_json_object(folder / "tokenizer_config.json")
        if self.tags:
            config |= {side: find_tag(name, self.tags).strip("_") for side, name in direction.languages.items()}
        write_json(folder / "tokenizer_config.json", config | {"clean_up_tokenization_spaces": False})
        write_json(folder / "generation_config.json", self._generation_config(direction.tgt_lang))


class Seq2SeqPrompter(Prompter):
    tokenizer: Seq2SeqTokenizer

    def __init__(self, settings: PromptSettings, tokenizer: Seq2SeqTokenizer) -> None:
        super().__init__(settings, tokenizer)
        if not settings.prompt_file and settings.prompts != "alpaca":  # the paper's two wordings are for chat models
            self.wording = _BARE_WORDING
        self._max_positions, self._is_t5 = tokenizer.model_config.max_positions, tokenizer.model_config.like_t5
        self._has_warned = False
        self._unshortened = self  # a copy with less source context still takes its target context from the original

    # ---- The direction ----

    def _language_tags(self, direction: Direction) -> str:
        return " ".join(find_tag(str(language), self.tokenizer.tags) for language in direction)

    def _task_prefix(self, stated: Direction) -> str:
        """Return what a model of T5's family, or one with target tags, reads before the source."""
        if tags := self.tokenizer.target_tags:
            return find_tag(str(self.direction(stated).tgt_lang), tags)
        return _T5_PREFIX.format(**self.language_names(stated))

    def direction(self, stated: Direction = NO_DIRECTION) -> Direction:
        """Return the direction, but refuse one that the model cannot be told."""
        direction, only = super().direction(stated), self.tokenizer.only_direction
        if self.tokenizer.tags:
            self._language_tags(direction)
        elif self.tokenizer.target_tags:
            find_tag(str(direction.tgt_lang), self.tokenizer.target_tags)
        elif all(only) and not all(map(same_language, map(str, only), map(str, direction))):
            has, wanted = (" into ".join(name_or_code(str(side)) for side in sides) for sides in (only, direction))
            raise UserError(f"this model has no language tags, and translates only {has}, not {wanted}; {_TAGS_ADVICE}")
        return direction

    def conditions_for(self, corpus: Corpus, settings: ConditionSettings) -> tuple[Condition, ...]:
        conditions = super().conditions_for(corpus, settings)
        has_tags = self.tokenizer.tags or self.tokenizer.target_tags
        if has_tags or (self.wording is _BARE_WORDING and not self._is_t5):
            directions = sorted({sentence.direction for sentence in corpus}, key=str)
            targets = sorted({name_or_code(str(self.direction(stated).tgt_lang)) for stated in directions})
            if len(targets) > 1 and not has_tags:
                confused = " from ".join(targets[:2])
                raise UserError(f"this model has no language tags, so it cannot tell {confused}; {_TAGS_ADVICE}")
        return conditions

    def with_direction(self, prompt: Prompt, direction: Direction = NO_DIRECTION) -> Prompt:
        turns = as_turns(prompt)
        if self.tokenizer.tags and turns[0].role != "system":
            return Turn("system", self._language_tags(self.direction(direction))), *turns
        if self.tokenizer.target_tags and not self.tokenizer.leading_tag(turns[0].content):
            tagged = turns[0]._replace(content=f"{self._task_prefix(direction)} {turns[0].content}")
            return tagged.content if isinstance(prompt, str) else (tagged, *turns[1:])
        if all(direction):
            self.direction(direction)  # refuses one that the model lacks
        return prompt

    # ---- The prompt ----

    def prompt(self, sentence: Sentence, condition: Condition, variant: int = 0) -> Prompt:
        """Return a prompt that fits. It loses its earliest context, then what follows, but never any of the source."""
        prompter, prompt = self, self._uncut_prompt(sentence, condition, variant)
        while condition == "ctx" and (excess := self._excess_tokens(prompt)):
            self._warn_of_shortening(sentence)
            if (shorter := prompter._with_less_context(sentence, excess)) is None:
                return self._uncut_prompt(sentence, "sent", variant)  # even the separators are too many
            prompter, shorter._unshortened = shorter, self
            prompt = prompter._uncut_prompt(sentence, condition, variant)
        return prompt

    def _uncut_prompt(self, sentence: Sentence, condition: Condition, variant: int) -> Prompt:
        if self.wording is not _BARE_WORDING:
            return self.with_direction(super().prompt(sentence, condition, variant), sentence.direction)
        turns = self._turns_in_context(sentence) if condition == "ctx" else [Turn("user", sentence.src)]
        if not (self._is_t5 or self.tokenizer.target_tags):
            return self.with_direction(sentence.src if len(turns) == 1 else tuple(turns), sentence.direction)
        prefix = self._task_prefix(sentence.direction)
        return f"{prefix} {sentence.src}" if len(turns) == 1 else (Turn("system", prefix), *turns)

    def _turns_in_context(self, sentence: Sentence) -> list[Turn]:
        """Return the source and its context. An empty part is kept, since its separator shows where the source is."""
        settings, turns = self.settings, []
        if settings.source_before != 0:
            turns.append(Turn("user", self.context(sentence).strip()))
        if settings.target_before:
            turns.append(Turn("assistant", self._unshortened._target_context(sentence)))
        turns.append(Turn("user", sentence.src))
        if settings.source_after:
            following = islice(sentence.following(), settings.source_after)
            turns.append(Turn("user", " ".join(segment.src for segment in following)))
        return turns

    def _target_context(self, sentence: Sentence) -> str:
        """Return the earlier translations, cut to leave half of the decoder's positions, or more for a long `ref`."""
        preceding = islice(sentence.preceding(), self.settings.target_before)
        context = self._last_tokens(segment.ref for segment in preceding if segment.ref)
        reference_length = len(self.tokenizer.target_side.spans(sentence.ref or ""))
        budget = min(self._max_positions // 2, self._max_positions - reference_length - _TARGET_OVERHEAD)
        if (kept := self.tokenizer.target_side.tail(context, max(0, budget))) != context:
            self._warn_of_shortening(sentence)
        return kept.strip()

    def _excess_tokens(self, prompt: Prompt) -> int:
        """Count the encoder's tokens beyond the model's positions. A prompt of few bytes need not be tokenised."""
        upper_bound = sum(len(text.encode(errors="replace")) + _TURN_OVERHEAD for _, text in as_turns(prompt))
        if upper_bound <= self._max_positions:
            return 0
        source, _ = split_prompt(self.tokenizer.encode_prompts([prompt])[0])
        return max(0, len(source) - self._max_positions)

    def _with_less_context(self, sentence: Sentence, excess: int) -> Self | None:
        """Return a prompter with fewer tokens before the source, or else one sentence fewer after it, or else None."""
        settings, context_length = self.settings, len(self.tokenizer.spans(self.context(sentence)))
        if tokens := min(context_length, settings.context_tokens + settings.context_stride):
            return self.with_settings(context_tokens=max(0, tokens - excess), context_stride=0)
        if following := len(list(islice(sentence.following(), settings.source_after))):
            return self.with_settings(source_after=following - 1)
        return None

    def _warn_of_shortening(self, sentence: Sentence) -> None:
        if not self._has_warned:
            log.warning(_SHORTENED, self._max_positions, sentence.name)
            self._has_warned = True

    # ---- For an export's model card ----

    def example_direction(self) -> Direction:
        """Return a direction between languages that the model has."""
        with suppress(UserError):
            return self.direction(super().example_direction())
        tags = self.tokenizer.tags or self.tokenizer.target_tags
        return self.settings.direction.or_else(Direction(*tags[:2]))

    def usage(self, settings: PromptSettings) -> str:
        parts = [self._describe_prompt(f"For a {settings.unit} alone", "sent")]
        if self.wording.ctx:
            parts += [self._describe_prompt("In context", "ctx"), self._describe_context(settings)]
        return "\n\n".join(parts)

    def _describe_prompt(self, heading: str, condition: Condition) -> str:
        prompt = self.prompt(self._example_sentence(), condition)
        source, prefix = self.tokenizer.spell_out(prompt)
        return (
            f"{heading}, give the tokenizer this text:\n\n{as_code(self.tokenizer.as_text(prompt))}\n\n"
            f"Then the encoder reads {as_code(source)}, and the decoder begins {as_code(prefix)}."
        )
