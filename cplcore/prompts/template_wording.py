"""Prompts for a model whose chat template words the request itself, as TranslateGemma's does."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from itertools import product

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.languages import language_code, language_name, require_language
from cplcore.method import Condition
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.chat_template import ChatTemplate, takes_languages
from cplcore.prompts.wording import WORDINGS, Prompter
from cplcore.runtime.errors import UserError
from cplcore.settings import PromptSettings


def _codes(spelling: str) -> list[str]:
    """The most exact first. A region may be left out, but not a script that is unusual for the language."""
    language, bare = require_language(spelling), language_code(spelling)
    codes = [language.to_tag(), language.simplify_script().to_tag()]
    same_script = language_name(bare) == language_name(spelling)
    return list(dict.fromkeys([*codes, bare if same_script else f"{bare}-{language.maximize().script}"]))


def _find_request(template: ChatTemplate, source: str, target: str) -> str:
    for codes in product(_codes(source), _codes(target)):
        if (request := template.request(*codes)) is not None:
            return request
    raise UserError(
        f"{template.folder}: the chat template has no wording for {source} to {target}; choose one with --prompts"
    )


class TemplatePrompter(Prompter):
    """The template has no place for context, so that goes before its request."""

    tokenizer: ChatTokenizer

    @cached_property
    def _request(self) -> Callable[..., str]:
        return cache(partial(_find_request, self.tokenizer.chat_template))

    def prompt(self, sentence: Sentence, condition: Condition, variant: int = 0) -> str:
        name = self.languages(sentence.direction)["src_lang"]
        direction = sentence.direction.or_else(self.settings.direction)
        asked = self._request(*direction) + sentence.src.strip()
        return asked if condition == "sent" else f"[{name}]:{self._all_context(sentence)}\n{asked}"


def prompter_for(settings: PromptSettings, tokenizer: ChatTokenizer) -> Prompter:
    """A template's own wording takes the place of our default one, and of no other."""
    prompter = Prompter(settings, tokenizer)
    if prompter.wording is WORDINGS["paper"] and takes_languages(tokenizer.template):
        return TemplatePrompter(settings, tokenizer)
    return prompter
