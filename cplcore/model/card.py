"""An export's README: where the model came from, and how to prompt it."""

import json
from pathlib import Path

from cplcore.corpus.corpus import place_in_documents
from cplcore.corpus.formats.segment import Fields, Segment
from cplcore.model.model import Model
from cplcore.prompts.chat import as_messages
from cplcore.prompts.prompt_file import field_names
from cplcore.prompts.settings import PromptSettings
from cplcore.prompts.template_wording import prompter_for
from cplcore.prompts.wording import Prompter

_CARD = """---
library_name: transformers
pipeline_tag: translation
tags: [cpl]
---

# {title}

{origin} The base model's licence applies.

## Prompts

{caveat}Send one of these as the user turn, in this folder's chat template, and decode greedily.
The template already turns thinking off, where the model has it. The stop tokens are {stop_ids}.

{prompts}

`cpl translate --model` and `cplcore.build_prompt` build these prompts from `cpl.json`."""


def _code(text: str) -> str:
    """Markdown that shows `text` as it is, whatever backticks it holds."""
    fence = "```" if "\n" in text else "`"
    while fence in text:
        fence += "`"
    return f"{fence}text\n{text}\n{fence}" if "\n" in text else f"{fence}{text}{fence}"


def _prompts(settings: PromptSettings, prompter: Prompter) -> str:
    wording = prompter.wording
    names = (name for own in (wording.system, wording.sent, wording.ctx) for name in field_names(own))
    fields = Fields("", ((name, f"{{{name}}}") for name in names))
    texts = ("{context}", "{earlier translations}"), ("{source}", None), ("{later source text}", None)
    example = place_in_documents(Segment("", src, ref, fields=fields) for src, ref in texts)[1]
    *system, alone = (message["content"] for message in as_messages(prompter.prompt(example, "sent")))
    parts = [*(f"Before it, as the system turn:\n\n{_code(text)}" for text in system)]
    parts.append(f"For a {settings.unit} alone:\n\n{_code(alone)}")
    if wording.ctx:
        before = "" if settings.source_before is None else f" (at most {settings.source_before})"
        least, stride = settings.context_tokens, settings.context_stride
        in_strides = f"at the start by the largest multiple of {stride} tokens that leaves at least {least}"
        cut = in_strides if stride else f"to the last {least} tokens"
        parts += [
            f"In context:\n\n{_code(as_messages(prompter.prompt(example, 'ctx'))[-1]['content'])}",
            f"`{{context}}` is the document's preceding source {settings.unit}s{before}, joined by "
            f"{_code(json.dumps(wording.separator))} and cut {cut}.\n"
            "It is empty at the start of a document.",
        ]
    return "\n\n".join(parts)


def model_card(model: Model, dtype: str, drift: object) -> str:
    recorded, name = model.recorded_prompting, model.source.name
    has_languages = bool(recorded.get("src_lang") and recorded.get("tgt_lang"))
    settings = PromptSettings().after(recorded | ({} if has_languages else {"src_lang": "en", "tgt_lang": "de"}))
    # With a small budget the placeholders themselves would be cut.
    prompter = prompter_for(settings.model_copy(update={"context_tokens": 1000}), model.tokenizer)

    # A folder's path means nothing to the card's readers, and may be private.
    base = Path(name).resolve().name if Path(name).is_dir() else name
    merged = " with a LoRA adapter merged in float32" if model.adapter else ""
    caveat = (
        "No one direction was recorded, so these are shown for English to German.\n"
        if "prompts" in recorded or "prompt_file" in recorded
        else "The training prompts were not recorded. These are CPL's defaults, shown for English to German.\n"
    )
    return _CARD.format(
        title="{src_lang} to {tgt_lang} translation".format(**prompter.languages())
        if has_languages
        else "A translation model",
        origin=f"{_code(base)}{merged}, saved in {dtype}." + (f" Rounding added {drift}." if drift else ""),
        caveat="" if has_languages else caveat,
        stop_ids=sorted(model.tokenizer.stop_ids),
        prompts=_prompts(settings, prompter),
    )
