"""The user turn under each condition."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from cplcore.corpus.corpus import Corpus, Sentence
from cplcore.corpus.languages import language_name
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.settings import CONDITIONS, Condition, ConditionSettings, PromptSettings
from cplcore.prompts.strided_window import StridedWindow
from cplcore.runtime.errors import UserError, log


class Wording(NamedTuple):
    sent: str
    ctx: str
    separator: str  # between the sentences of the context


_TRANSLATE = "Translate the text enclosed in triple quotes from {src_lang} into {tgt_lang} without any explanation."
_GIVEN = "Given the provided context, translate the following {src_lang} {unit} to {tgt_lang}."
WORDINGS = {
    "paper": Wording(
        sent=_TRANSLATE + '\n{src_lang}: """{src}"""',
        ctx="[{src_lang}]:{context}\n" + _GIVEN + "\n[{src_lang}]:{src}",
        separator="\n",
    ),
    "released": Wording(
        sent=_TRANSLATE + " \n{src_lang}: \n'''{src}'''",
        ctx="[{src_lang}]:{context}\n  " + _GIVEN + "\n  [{src_lang}]:{src}",
        separator="\n ",
    ),
    "alpaca": Wording(
        sent="Instruction: {instruction}\nInput: {src}\nOutput:",
        ctx="Instruction: {instruction}\nContext: {context}\nInput: {src}\nOutput:",
        separator="\n",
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


def conditions_for(corpus: Corpus, settings: ConditionSettings) -> tuple[Condition, ...]:
    if settings.includes("ctx") and not corpus.has_documents:
        problem = f"{corpus.name} has no documents, so there is no context for the ctx condition"
        if settings.condition:
            raise UserError(f"{problem}; give --docs, or use --condition sent")
        log.warning("%s: using sent alone", problem)
        return ("sent",)
    return tuple(filter(settings.includes, CONDITIONS))


class Prompter:
    def __init__(self, settings: PromptSettings, tokenizer: ChatTokenizer) -> None:
        self.settings, self.tokenizer, self.wording = settings, tokenizer, WORDINGS[settings.prompts]
        self._strided = StridedWindow(settings, tokenizer, self.wording.separator)

    @cached_property
    def languages(self) -> dict[str, str]:
        """Their English names. Data that brings its own prompts needs none."""
        if not (self.settings.src_lang and self.settings.tgt_lang):
            raise UserError("--src-lang and --tgt-lang are required to write the prompts")
        return {key: language_name(spelling) for key, spelling in self.settings.languages.items()}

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
        blocks = [self.context(sentence)]
        if count := self.settings.target_before:
            translations = (segment.ref for segment in islice(sentence.preceding(), count) if segment.ref)
            blocks.append(f"[{self.languages['tgt_lang']}]:{self._last_tokens(translations)}")
        if count := self.settings.source_after:
            following = self.wording.separator.join(segment.src for segment in islice(sentence.following(), count))
            blocks.append(f"[{self.languages['src_lang']}, what follows]:{following}")
        return "\n".join(blocks)

    def prompt(self, sentence: Sentence, condition: Condition, variant: int = 0) -> str:
        fields = self.languages | {"unit": self.settings.unit}
        fields |= {"src": sentence.src, "instruction": INSTRUCTIONS[variant % len(INSTRUCTIONS)].format(**fields)}
        if condition == "sent":
            return self.wording.sent.format(**fields)
        return self.wording.ctx.format(context=self._all_context(sentence), **fields)
