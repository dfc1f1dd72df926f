"""A sentence's prompt under each condition: the built-in wordings, the context window, and a wording's fields."""

import json
from bisect import bisect_left
from collections.abc import Iterable
from functools import cache, partial
from itertools import islice, product
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

from cplcore.corpus.corpus import Corpus, Document, Fields, Segment, Sentence, place_in_documents
from cplcore.corpus.languages import language_code, language_name, require_language, same_language
from cplcore.corpus.termbase import read_termbase
from cplcore.method import CONDITIONS, Condition
from cplcore.prompts.prompt_file import BUILT_IN_FIELDS, LANGUAGE_FIELDS, Wording, field_names, fill_fields
from cplcore.prompts.tokens import ModelTokenizer, Prompt, Turn, as_turns
from cplcore.runtime.errors import UserError, did_you_mean, log
from cplcore.settings import ConditionSettings, Direction, PromptSettings

if TYPE_CHECKING:  # selecting pairs uses this file, and needs no chat template
    from cplcore.prompts.chat import ChatTokenizer

NO_DIRECTION = Direction()
_NO_LANGUAGES = "--src-lang and --tgt-lang are required to write the prompts"
_TRANSLATE = "Translate the text enclosed in triple quotes from {src_lang} into {tgt_lang} without any explanation."
_GIVEN = "Given the provided context, translate the following {src_lang} {unit} to {tgt_lang}."
WORDINGS = {
    "paper": Wording(
        sent=_TRANSLATE + '\n{src_lang}: """{src}"""',
        ctx="[{src_lang}]:{context}\n" + _GIVEN + "\n[{src_lang}]:{src}",
    ),
    "released": Wording(
        sent=_TRANSLATE + " \n{src_lang}: \n'''{src}'''",
        ctx="[{src_lang}]:{context}\n  " + _GIVEN + "\n  [{src_lang}]:{src}",
        separator="\n ",
    ),
    "alpaca": Wording(
        sent="Instruction: {instruction}\nInput: {src}\nOutput:",
        ctx="Instruction: {instruction}\nContext: {context}\nInput: {src}\nOutput:",
    ),
}
# For "alpaca". SFT takes them in turn; sampling and translating use the first.
INSTRUCTIONS = (
    "Translate the following {src_lang} {unit} into {tgt_lang}.",
    "Translate the following {unit} into {tgt_lang}.",
    "Give the {tgt_lang} translation of this {src_lang} {unit}.",
    "How is this {src_lang} {unit} written in {tgt_lang}?",
    "Rewrite the input in {tgt_lang}, keeping its meaning.",
    "Translate from {src_lang} to {tgt_lang}.",
)
_USAGE = """Send one of these as the user turn, in this folder's chat template, and decode greedily.
The template already turns thinking off, where the model has it. The stop tokens are {stop_ids}."""


class Prompter:
    """Writes the prompts of a decoder-only model."""

    def __init__(self, settings: PromptSettings, tokenizer: ModelTokenizer) -> None:
        self.settings, self.tokenizer = settings, tokenizer
        self.wording = settings.prompt_file if isinstance(settings.prompt_file, Wording) else WORDINGS[settings.prompts]
        # Kept for every live document, because --target-before translates documents side by side.
        self._strided_lengths = WeakKeyDictionary[Document, list[int]]()

    def with_settings(self, **changes: Any) -> Self:
        return type(self)(self.settings.part(PromptSettings, **changes), self.tokenizer)

    def direction(self, stated: Direction = NO_DIRECTION) -> Direction:
        """Return the direction that a sentence states, or else that of the settings."""
        if not all(direction := stated.or_else(self.settings.direction)):
            raise UserError(_NO_LANGUAGES)
        return direction

    def language_names(self, stated: Direction = NO_DIRECTION) -> dict[str, str]:
        """Return the English names of `src_lang` and `tgt_lang`."""
        return {key: language_name(spelling) for key, spelling in self.direction(stated).languages.items()}

    # ---- The prompt ----

    def prompt(self, sentence: Sentence, condition: Condition, variant: int = 0) -> Prompt:
        """Return a sentence's prompt. `variant` chooses among the `INSTRUCTIONS`."""
        value_of = partial(self._field, sentence, variant)
        user_turn = fill_fields(self._template(condition), value_of)
        if self.wording.system is None:
            return user_turn
        return Turn("system", fill_fields(self.wording.system, value_of)), Turn("user", user_turn)

    def with_direction(self, prompt: Prompt, direction: Direction = NO_DIRECTION) -> Prompt:
        """Add language tags to a prompt from a user's file, if the model needs them. A decoder does not."""
        return prompt

    def _template(self, condition: Condition) -> str:
        if (template := self.wording.sent if condition == "sent" else self.wording.ctx) is None:
            raise UserError("the prompt file has no 'ctx', so only the sent condition can be used")
        return template

    def _field(self, sentence: Sentence, variant: int, name: str) -> str:
        match name:
            case "src":
                return sentence.src
            case "context":
                return self._context_field(sentence)
            case "unit":
                return self.settings.unit
            case "src_lang" | "tgt_lang":
                return language_name(getattr(self.direction(sentence.direction), name))
            case "src_code" | "tgt_code":
                return language_code(getattr(self.direction(sentence.direction), name.replace("code", "lang")))
            case "instruction" if not self.settings.prompt_file:
                return fill_fields(INSTRUCTIONS[variant % len(INSTRUCTIONS)], partial(self._field, sentence, variant))
            case "terms" if self.settings.termbase:
                return read_termbase(self.settings.termbase, self.direction(sentence.direction)).describe(sentence.src)
        return self._row_field(sentence, name)

    def _row_field(self, sentence: Sentence, name: str, file: object = None) -> str:
        if (text := sentence.fields.text(name) or self.wording.defaults.get(name)) is not None:
            return text
        where = sentence.fields.where or (
            f"{file}:{sentence.line}" if file and sentence.line else f"sentence {sentence.name}"
        )
        hint = did_you_mean(name, {*BUILT_IN_FIELDS, *sentence.fields} - {name})
        source = "with --termbase, " if name == "terms" else ""
        raise UserError(
            f"{where}: the prompt's field {name!r} is missing or empty{hint}; "
            f"give it {source}in the row, or under [defaults] in the prompt file"
        )

    def conditions_for(self, corpus: Corpus, settings: ConditionSettings) -> tuple[Condition, ...]:
        """Return the conditions that are wanted and possible. Refuse a row that lacks what their prompts need."""
        conditions = tuple(filter(settings.includes, CONDITIONS))
        if "ctx" in conditions and not corpus.has_documents:
            problem = f"{corpus.name} has no documents, so there is no context for the ctx condition"
            if settings.condition:
                raise UserError(f"{problem}; give --docs, or use --condition sent")
            log.warning("%s: using sent alone", problem)
            conditions = ("sent",)
        elif not (settings.condition or self.wording.ctx):
            log.warning("the prompt file has no 'ctx': using sent alone")
            conditions = ("sent",)
        templates = self.wording.system, *map(self._template, conditions)
        self._require_fields(corpus, {name for template in templates for name in field_names(template)})
        return conditions

    def _require_fields(self, corpus: Corpus, names: set[str]) -> None:
        from_termbase = names & {"terms"} if self.settings.termbase else set()
        row_fields = sorted(names - BUILT_IN_FIELDS - from_termbase) if self.settings.prompt_file else []
        needs_languages = names & LANGUAGE_FIELDS or from_termbase or not self.settings.prompt_file
        for sentence in corpus:
            if needs_languages and not all(sentence.direction.or_else(self.settings.direction)):
                if sentence.fields.where and any(all(other.direction) for other in corpus):
                    raise UserError(f"{sentence.fields.where}: this row does not name two known languages")
                raise UserError(_NO_LANGUAGES)
            if sentence.src.strip():
                for name in row_fields:
                    self._row_field(sentence, name, corpus.name)

    # ---- The context ----

    def _context_field(self, sentence: Sentence) -> str:
        """Return `{context}`. Target context is the earlier segments' `ref`, where decoding puts the model's output."""
        blocks, languages = [self.context(sentence)], partial(self.language_names, sentence.direction)
        if count := self.settings.target_before:
            translations = (segment.ref for segment in islice(sentence.preceding(), count) if segment.ref)
            blocks.append(f"[{languages()['tgt_lang']}]:{self._last_tokens(translations)}")
        if count := self.settings.source_after:
            following = self.wording.separator.join(segment.src for segment in islice(sentence.following(), count))
            blocks.append(f"[{languages()['src_lang']}, what follows]:{following}")
        return "\n".join(blocks)

    def context(self, sentence: Sentence) -> str:
        """Return the document's preceding source text, cut to its last tokens."""
        if self.settings.context_stride:
            return self._strided_context(sentence)
        return self._last_tokens(segment.src for segment in islice(sentence.preceding(), self.settings.source_before))

    def _last_tokens(self, nearest_first: Iterable[str]) -> str:
        """Join the texts in the document's order, and return their last --context-tokens tokens."""
        budget, parts = self.settings.context_tokens, []
        characters, enough = 0, 6 * budget
        for part in nearest_first:
            parts.append(part)
            characters += len(part)
            # Tokenising the whole document for each of its sentences would take quadratic time.
            if characters > enough:
                text = self.wording.separator.join(reversed(parts))
                if len(tail := self.tokenizer.tail(text, budget)) < len(text):
                    return tail
                enough *= 2
        return self.tokenizer.tail(self.wording.separator.join(reversed(parts)), budget)

    def _strided_context(self, sentence: Sentence) -> str:
        """Return a context whose start moves in strides, so that neighbouring sentences' prompts begin alike."""
        if sentence.doc is None:
            return ""
        if sentence.document not in self._strided_lengths:
            self._strided_lengths[sentence.document] = self._measure_strided_contexts(sentence.document)
        length, separator = self._strided_lengths[sentence.document][sentence.index], self.wording.separator
        parts, characters = [], -len(separator)
        for segment in islice(sentence.preceding(), self.settings.source_before):
            parts.append(segment.src)
            characters += len(separator) + len(segment.src)
            if characters >= length:
                break
        return separator.join(reversed(parts))[max(0, characters - length) :]

    def _measure_strided_contexts(self, document: Document) -> list[int]:
        """Count the characters of each segment's context. Strides are counted from the document's first token."""
        budget, stride, separator = self.settings.context_tokens, self.settings.context_stride, self.wording.separator
        spans = self.tokenizer.spans(separator.join(segment.src for segment in document if segment.src.strip()))
        token_starts, lengths, end = [start for start, _ in spans], [], 0
        for segment in document:
            dropped = max(0, bisect_left(token_starts, end) - budget) // stride * stride
            # A character split over two tokens counts as the earlier one's, and so is left out.
            lengths.append(max(0, end - spans[dropped - 1][1]) if dropped else end)
            if segment.src.strip():
                end += len(segment.src) + (len(separator) if end else 0)
        return lengths

    # ---- For an export's model card ----

    def example_direction(self) -> Direction:
        """Return the direction of the settings, with English or German for a language that they lack."""
        source, target = self.settings.direction
        source = source or ("de" if target and same_language(target, "en") else "en")
        return Direction(source, target or ("de" if same_language(source, "en") else "en"))

    def usage(self, settings: PromptSettings) -> str:
        """Describe in Markdown how another program should prompt a model that was trained with these settings."""
        example = self._example_sentence()
        *system_turns, alone = as_turns(self.prompt(example, "sent"))
        parts = [_USAGE.format(stop_ids=sorted(self.tokenizer.stop_ids))]
        parts += [f"Before it, as the system turn:\n\n{as_code(turn.content)}" for turn in system_turns]
        parts.append(f"For a {settings.unit} alone:\n\n{as_code(alone.content)}")
        if self.wording.ctx:
            in_context = as_turns(self.prompt(example, "ctx"))[-1]
            parts += [f"In context:\n\n{as_code(in_context.content)}", self._describe_context(settings)]
        return "\n\n".join(parts)

    def _example_sentence(self) -> Sentence:
        """Return a sentence whose texts and fields are all names in braces."""
        templates = self.wording.system, self.wording.sent, self.wording.ctx
        fields = Fields("", ((name, f"{{{name}}}") for template in templates for name in field_names(template)))
        texts = ("{context}", "{earlier translations}"), ("{source}", None), ("{later source text}", None)
        return place_in_documents(Segment("", src, ref, fields=fields) for src, ref in texts)[1]

    def _describe_context(self, settings: PromptSettings) -> str:
        at_most = "" if settings.source_before is None else f" (at most {settings.source_before})"
        budget, stride = settings.context_tokens, settings.context_stride
        in_strides = f"at the start by the largest multiple of {stride} tokens that leaves at least {budget}"
        cut = in_strides if stride else f"to the last {budget} tokens"
        return (
            f"`{{context}}` is the document's preceding source {settings.unit}s{at_most}, joined by "
            f"{as_code(json.dumps(self.wording.separator))} and cut {cut}.\n"
            "It is empty at the start of a document."
        )


def as_code(text: str) -> str:
    """Return Markdown that shows `text` as it is, whatever backticks it holds."""
    fence = "```" if "\n" in text else "`"
    while fence in text:
        fence += "`"
    return f"{fence}text\n{text}\n{fence}" if "\n" in text else f"{fence}{text}{fence}"


class TemplatePrompter(Prompter):
    """Writes the prompts of a model whose chat template words the request itself, as TranslateGemma's does."""

    def __init__(self, settings: PromptSettings, tokenizer: "ChatTokenizer") -> None:
        super().__init__(settings, tokenizer)
        self._chat_template = tokenizer.chat_template
        self._request = cache(self._find_request)

    def prompt(self, sentence: Sentence, condition: Condition, variant: int = 0) -> str:
        source_name = self.language_names(sentence.direction)["src_lang"]
        request = self._request(*self.direction(sentence.direction)) + sentence.src.strip()
        # The template has no place for context, so that goes before its request.
        return request if condition == "sent" else f"[{source_name}]:{self._context_field(sentence)}\n{request}"

    def _find_request(self, source: str, target: str) -> str:
        for codes in product(_codes_to_try(source), _codes_to_try(target)):
            if (request := self._chat_template.request(*codes)) is not None:
                return request
        raise UserError(
            f"{self.tokenizer.folder}: the chat template has no wording for {source} to {target}; "
            "choose one with --prompts"
        )


def _codes_to_try(spelling: str) -> list[str]:
    """Return a language's codes, the most exact first. A region may be left out, but not an unusual script."""
    language, bare = require_language(spelling), language_code(spelling)
    codes = [language.to_tag(), language.simplify_script().to_tag()]
    same_script = language_name(bare) == language_name(spelling)
    return list(dict.fromkeys([*codes, bare if same_script else f"{bare}-{language.maximize().script}"]))


def prompter_for(settings: PromptSettings, tokenizer: "ChatTokenizer") -> Prompter:
    """Choose the prompter. A template's wording replaces our default one, but no other."""
    prompter = Prompter(settings, tokenizer)
    if prompter.wording is WORDINGS["paper"] and tokenizer.takes_languages:
        return TemplatePrompter(settings, tokenizer)
    return prompter
