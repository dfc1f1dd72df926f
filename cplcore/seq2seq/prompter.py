"""An encoder-decoder's prompts: tags or T5's request, and context joined to the source by a separator."""

from contextlib import suppress
from itertools import islice

from cplcore.corpus.corpus import Corpus, Sentence
from cplcore.corpus.languages import name_or_code, same_language
from cplcore.method import CONDITIONS, Condition
from cplcore.prompts.prompt_file import Wording
from cplcore.prompts.strided_window import StridedWindow
from cplcore.prompts.tokens import Prompt, Turn
from cplcore.prompts.usage import about_context, as_code, example_sentence
from cplcore.prompts.wording import UNSTATED, Prompter
from cplcore.runtime.errors import UserError, log
from cplcore.seq2seq.tags import find_tag
from cplcore.seq2seq.tokenizer import TwoSidedTokenizer
from cplcore.settings import ConditionSettings, Direction, PromptSettings

_BARE = Wording(sent="{src}", ctx="{context} {src}", separator=" ")  # only its fields and separator count
_T5_REQUEST = "translate {src_lang} to {tgt_lang}:"
_MARKS = 2  # tokens of a turn beyond one a byte, at most: a word's start and a separator
_AROUND_TRANSLATIONS = 4  # tokens: the start, a tag, a separator and the end
_FOR_TAGS = "give `cpl init` a corpus with all the directions"


class TwoSidedPrompter(Prompter):
    tokenizer: TwoSidedTokenizer

    def __init__(self, settings: PromptSettings, tokenizer: TwoSidedTokenizer) -> None:
        super().__init__(settings, tokenizer)
        self._has_warned, self._unshortened = False, self
        if not settings.prompt_file and settings.prompts != "alpaca":  # the paper's two wordings are for chat models
            self.wording, self._strided = _BARE, StridedWindow(settings, tokenizer, _BARE.separator)

    def _tags(self, direction: Direction) -> str:
        return " ".join(find_tag(str(language), self.tokenizer.tags) for language in direction)

    def _request(self, own: Direction) -> str:
        if tags := self.tokenizer.target_tags:
            return find_tag(str(self.direction(own).tgt_lang), tags)
        return _T5_REQUEST.format(**self.languages(own))

    def direction(self, own: Direction = UNSTATED) -> Direction:
        """Refuses one that the model cannot be told."""
        direction, only = super().direction(own), self.tokenizer.only_direction
        if self.tokenizer.tags:
            self._tags(direction)
        elif self.tokenizer.target_tags:
            find_tag(str(direction.tgt_lang), self.tokenizer.target_tags)
        elif all(only) and not all(map(same_language, map(str, only), map(str, direction))):
            has, asked = (" into ".join(name_or_code(str(side)) for side in sides) for sides in (only, direction))
            raise UserError(f"this model has no language tags, and translates only {has}, not {asked}; {_FOR_TAGS}")
        return direction

    def conditions_for(self, corpus: Corpus, settings: ConditionSettings) -> tuple[Condition, ...]:
        conditions, stated = super().conditions_for(corpus, settings), {own.direction for own in corpus}
        has_tags = self.tokenizer.tags or self.tokenizer.target_tags
        if has_tags or (self.wording is _BARE and not self.tokenizer.shape.like_t5):
            targets = sorted({name_or_code(str(self.direction(own).tgt_lang)) for own in sorted(stated, key=str)})
            if len(targets) > 1 and not has_tags:
                raise UserError(
                    f"this model has no language tags, so it cannot tell {' from '.join(targets[:2])}; {_FOR_TAGS}"
                )
        return conditions

    def brought(self, prompt: Prompt, direction: Direction = UNSTATED) -> Prompt:
        turns = (Turn("user", prompt),) if isinstance(prompt, str) else prompt
        if self.tokenizer.tags and turns[0].role != "system":
            return Turn("system", self._tags(self.direction(direction))), *turns
        if self.tokenizer.target_tags and not self.tokenizer.leading_tag(turns[0].content):
            tagged = turns[0]._replace(content=f"{self._request(direction)} {turns[0].content}")
            return tagged.content if isinstance(prompt, str) else (tagged, *turns[1:])
        if all(direction):
            self.direction(direction)
        return prompt

    def _earlier_translations(self, sentence: Sentence) -> str:
        """They leave the translation half of the decoder's positions, and a longer reference as many as it needs."""
        preceding, most = islice(sentence.preceding(), self.settings.target_before), self.tokenizer.shape.max_positions
        whole = self._last_tokens(segment.ref for segment in preceding if segment.ref)
        room = min(most // 2, most - len(self.tokenizer.spans(sentence.ref or "")) - _AROUND_TRANSLATIONS)
        if (kept := self.tokenizer.tail(whole, max(0, room))) != whole:
            self._warn(sentence)
        return kept.strip()

    def _whole(self, sentence: Sentence, condition: Condition, variant: int) -> Prompt:
        if self.wording is not _BARE:
            return self.brought(super().prompt(sentence, condition, variant), sentence.direction)
        settings, turns = self.settings, [Turn("user", sentence.src)]
        if condition == "ctx":  # a part that is empty keeps its separator, which shows where the source is
            before = [Turn("user", self.context(sentence).strip())] * (settings.source_before != 0)
            if settings.target_before:
                before.append(Turn("assistant", self._unshortened._earlier_translations(sentence)))
            following = " ".join(segment.src for segment in islice(sentence.following(), settings.source_after))
            turns = before + turns + [Turn("user", following)] * bool(settings.source_after)
        if not self.tokenizer.shape.like_t5:
            return self.brought(sentence.src if len(turns) == 1 else tuple(turns), sentence.direction)
        request = self._request(sentence.direction)
        return f"{request} {sentence.src}" if len(turns) == 1 else (Turn("system", request), *turns)

    def _excess(self, prompt: Prompt) -> int:
        """The source's tokens beyond the model's positions, if it has any."""
        texts, most = (
            [prompt] if isinstance(prompt, str) else [turn.content for turn in prompt],
            self.tokenizer.shape.max_positions,
        )
        if sum(len(text.encode(errors="replace")) + _MARKS for text in texts) <= most:
            return 0
        return max(0, -int(self.tokenizer.encode_prompts([prompt])[0][0]) - most)

    def _warn(self, sentence: Sentence) -> None:
        if not self._has_warned:
            message = (
                "context is shortened wherever a prompt would exceed the model's %d positions, first in sentence %s"
            )
            log.warning(message, self.tokenizer.shape.max_positions, sentence.name)
            self._has_warned = True

    def _shorter(self, sentence: Sentence, excess: int) -> "TwoSidedPrompter | None":
        settings, kept = self.settings, len(self.tokenizer.spans(self.context(sentence)))
        if tokens := min(kept, settings.context_tokens + settings.context_stride):
            return self.with_settings(context_tokens=max(0, tokens - excess), context_stride=0)
        if following := len(list(islice(sentence.following(), settings.source_after))):
            return self.with_settings(source_after=following - 1)
        return None

    def prompt(self, sentence: Sentence, condition: Condition, variant: int = 0) -> Prompt:
        """One that is too long loses its earliest context, then what follows. The source itself is never cut."""
        prompter, prompt = self, self._whole(sentence, condition, variant)
        while condition == "ctx" and (excess := self._excess(prompt)):
            self._warn(sentence)
            if (shorter := prompter._shorter(sentence, excess)) is None:
                return self._whole(sentence, "sent", variant)  # even the separators are too many
            prompter, shorter._unshortened = shorter, self
            prompt = prompter._whole(sentence, condition, variant)
        return prompt

    def example_direction(self) -> Direction:
        """Of languages that the model has."""
        tags, stated = self.tokenizer.tags or self.tokenizer.target_tags, self.settings.direction
        with suppress(UserError):
            return self.direction(super().example_direction())
        return stated.or_else(Direction(*tags[:2]))

    def usage(self, settings: PromptSettings) -> str:
        example, parts = example_sentence(self.wording), []
        for condition, name in zip(CONDITIONS, (f"For a {settings.unit} alone", "In context"), strict=True):
            if condition == "sent" or self.wording.ctx:
                source, start = self.tokenizer.spelt_out(prompt := self.prompt(example, condition))
                parts.append(f"{name}, give the tokenizer this text:\n\n{as_code(self.tokenizer.as_text(prompt))}")
                parts.append(f"Then the encoder reads {as_code(source)}, and the decoder begins {as_code(start)}.")
        return "\n\n".join([*parts, *[about_context(settings, self.wording)] * bool(self.wording.ctx)])
