"""A sentence's prompt under each condition."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any, Self

from cplcore.corpus.corpus import Corpus, Sentence
from cplcore.corpus.languages import language_code, language_name, same_language
from cplcore.method import CONDITIONS, Condition
from cplcore.prompts.prompt_file import LANGUAGE_FIELDS, OWN_FIELDS, Wording, field_names, filled
from cplcore.prompts.strided_window import StridedWindow
from cplcore.prompts.tokens import ModelTokenizer, Prompt, Turn
from cplcore.prompts.usage import chat_usage
from cplcore.runtime.errors import UserError, did_you_mean, log
from cplcore.settings import ConditionSettings, Direction, PromptSettings

UNSTATED = Direction()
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


class Prompter:
    def __init__(self, settings: PromptSettings, tokenizer: ModelTokenizer) -> None:
        self.settings, self.tokenizer = settings, tokenizer
        self.wording = settings.prompt_file if isinstance(settings.prompt_file, Wording) else WORDINGS[settings.prompts]
        self._strided = StridedWindow(settings, tokenizer, self.wording.separator)

    def with_settings(self, **changes: Any) -> Self:
        return type(self)(self.settings.part(PromptSettings, **changes), self.tokenizer)

    def direction(self, own: Direction = UNSTATED) -> Direction:
        """The settings stand in for a sentence that has no direction of its own."""
        if not all(direction := own.or_else(self.settings.direction)):
            raise UserError(_NO_LANGUAGES)
        return direction

    def languages(self, own: Direction = UNSTATED) -> dict[str, str]:
        """Their English names."""
        return {key: language_name(spelling) for key, spelling in self.direction(own).languages.items()}

    def template(self, condition: Condition) -> str:
        if (template := self.wording.sent if condition == "sent" else self.wording.ctx) is None:
            raise UserError("the prompt file has no 'ctx', so only the sent condition can be used")
        return template

    def conditions_for(self, corpus: Corpus, settings: ConditionSettings) -> tuple[Condition, ...]:
        """Those that are wanted and possible. Refuses a row that lacks what its prompts need, before any work."""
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
        names = {name for own in (self.wording.system, *map(self.template, conditions)) for name in field_names(own)}
        of_rows = sorted(names - OWN_FIELDS) if self.settings.prompt_file else []
        needs_languages = names & LANGUAGE_FIELDS or not self.settings.prompt_file
        for sentence in corpus:
            if needs_languages and not all(sentence.direction.or_else(self.settings.direction)):
                of_one_row = sentence.fields.where and any(all(own.direction) for own in corpus)
                raise UserError(
                    f"{sentence.fields.where}: this row does not name two known languages"
                    if of_one_row
                    else _NO_LANGUAGES
                )
            for name in of_rows if sentence.src.strip() else ():
                self._of_row(sentence, name, corpus.name)
        return conditions

    def _last_tokens(self, nearest_first: Iterable[str]) -> str:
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

    def context(self, sentence: Sentence) -> str:
        """The document's preceding source text, cut to its last tokens."""
        if self.settings.context_stride:
            return self._strided.context(sentence)
        return self._last_tokens(segment.src for segment in islice(sentence.preceding(), self.settings.source_before))

    def _all_context(self, sentence: Sentence) -> str:
        """Target context is the `ref` of the earlier segments, where decoding puts the model's own output."""
        blocks, languages = [self.context(sentence)], partial(self.languages, sentence.direction)
        if count := self.settings.target_before:
            translations = (segment.ref for segment in islice(sentence.preceding(), count) if segment.ref)
            blocks.append(f"[{languages()['tgt_lang']}]:{self._last_tokens(translations)}")
        if count := self.settings.source_after:
            following = self.wording.separator.join(segment.src for segment in islice(sentence.following(), count))
            blocks.append(f"[{languages()['src_lang']}, what follows]:{following}")
        return "\n".join(blocks)

    def _of_row(self, sentence: Sentence, name: str, file: object = None) -> str:
        if (text := sentence.fields.text(name) or self.wording.defaults.get(name)) is not None:
            return text
        where = sentence.fields.where or (
            f"{file}:{sentence.line}" if file and sentence.line else f"sentence {sentence.name}"
        )
        hint = did_you_mean(name, {*OWN_FIELDS, *sentence.fields} - {name})
        raise UserError(
            f"{where}: the prompt's field {name!r} is missing or empty{hint}; "
            "give it in the row, or under [defaults] in the prompt file"
        )

    def _field(self, sentence: Sentence, variant: int, name: str) -> str:
        match name:
            case "src":
                return sentence.src
            case "context":
                return self._all_context(sentence)
            case "unit":
                return self.settings.unit
            case "src_lang" | "tgt_lang":
                return language_name(getattr(self.direction(sentence.direction), name))
            case "src_code" | "tgt_code":
                return language_code(getattr(self.direction(sentence.direction), name.replace("code", "lang")))
            case "instruction" if not self.settings.prompt_file:
                return filled(INSTRUCTIONS[variant % len(INSTRUCTIONS)], partial(self._field, sentence, variant))
        return self._of_row(sentence, name)

    def prompt(self, sentence: Sentence, condition: Condition, variant: int = 0) -> Prompt:
        value_of = partial(self._field, sentence, variant)
        asked = filled(self.template(condition), value_of)
        if self.wording.system is None:
            return asked
        return Turn("system", filled(self.wording.system, value_of)), Turn("user", asked)

    def brought(self, prompt: Prompt, direction: Direction = UNSTATED) -> Prompt:
        """One from a user's file, with whatever else the model must be told."""
        return prompt

    def example_direction(self) -> Direction:
        """For a card, which may have no recorded one to show."""
        source, target = self.settings.direction
        source = source or ("de" if target and same_language(target, "en") else "en")
        return Direction(source, target or ("de" if same_language(source, "en") else "en"))

    def usage(self, settings: PromptSettings) -> str:
        """For the card of a model that was trained with these settings."""
        return chat_usage(settings, self.wording, self.prompt, self.tokenizer.stop_ids)
