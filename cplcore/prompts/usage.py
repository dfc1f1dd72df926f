"""How to prompt a model from another program, in Markdown, for an export's card."""

import json
from collections.abc import Callable

from cplcore.corpus.corpus import Sentence, place_in_documents
from cplcore.corpus.formats.segment import Fields, Segment
from cplcore.method import Condition
from cplcore.prompts.prompt_file import Wording, field_names
from cplcore.prompts.tokens import Prompt, as_messages
from cplcore.settings import PromptSettings

_CHAT = """Send one of these as the user turn, in this folder's chat template, and decode greedily.
The template already turns thinking off, where the model has it. The stop tokens are {stop_ids}."""


def as_code(text: str) -> str:
    """Markdown that shows `text` as it is, whatever backticks it holds."""
    fence = "```" if "\n" in text else "`"
    while fence in text:
        fence += "`"
    return f"{fence}text\n{text}\n{fence}" if "\n" in text else f"{fence}{text}{fence}"


def example_sentence(wording: Wording) -> Sentence:
    """Made of placeholders."""
    names = (name for own in (wording.system, wording.sent, wording.ctx) for name in field_names(own))
    fields = Fields("", ((name, f"{{{name}}}") for name in names))
    texts = ("{context}", "{earlier translations}"), ("{source}", None), ("{later source text}", None)
    return place_in_documents(Segment("", src, ref, fields=fields) for src, ref in texts)[1]


def about_context(settings: PromptSettings, wording: Wording) -> str:
    before = "" if settings.source_before is None else f" (at most {settings.source_before})"
    least, stride = settings.context_tokens, settings.context_stride
    in_strides = f"at the start by the largest multiple of {stride} tokens that leaves at least {least}"
    cut = in_strides if stride else f"to the last {least} tokens"
    return (
        f"`{{context}}` is the document's preceding source {settings.unit}s{before}, joined by "
        f"{as_code(json.dumps(wording.separator))} and cut {cut}.\n"
        "It is empty at the start of a document."
    )


def chat_usage(
    settings: PromptSettings, wording: Wording, prompt: Callable[[Sentence, Condition], Prompt], stop_ids: set[int]
) -> str:
    example = example_sentence(wording)
    *system, alone = (message["content"] for message in as_messages(prompt(example, "sent")))
    parts = [_CHAT.format(stop_ids=sorted(stop_ids))]
    parts += [*(f"Before it, as the system turn:\n\n{as_code(text)}" for text in system)]
    parts.append(f"For a {settings.unit} alone:\n\n{as_code(alone)}")
    if wording.ctx:
        in_context = as_messages(prompt(example, "ctx"))[-1]["content"]
        parts += [f"In context:\n\n{as_code(in_context)}", about_context(settings, wording)]
    return "\n\n".join(parts)
