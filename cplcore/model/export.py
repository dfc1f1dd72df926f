"""A model with its adapter merged, its tokenizer and a card."""

import json
from pathlib import Path
from typing import NamedTuple

import torch

from cplcore.corpus.corpus import place_in_documents
from cplcore.corpus.formats.segment import Segment
from cplcore.model.decoder import Decoder
from cplcore.model.lora import Lora, projections
from cplcore.model.model import Model
from cplcore.model.saving import write_model
from cplcore.model.source import Notes
from cplcore.prompts.settings import CONDITIONS, PromptSettings
from cplcore.prompts.template_wording import prompter_for
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import write_lines

_CARD = """---
library_name: transformers
pipeline_tag: translation
tags: [cpl]
---

# {title}

{origin} The base model's licence applies.

## Prompts

{caveat}Send one of these as the only user turn, in this folder's chat template, and decode greedily.
The template already turns thinking off, where the model has it. The stop tokens are {stop_ids}.

For a {unit} alone:

{sent}

In context:

{ctx}

`{{context}}` is {context}, joined by `{separator}` and cut {cut}.
It is empty at the start of a document. `cpl translate --model` builds these prompts from `cpl.json`."""


class Drift(NamedTuple):
    """What rounding the merged weights does to the adapter's update."""

    relative_error: float  # the norm of the rounding error over the norm of the update
    updates_lost: float  # the share of updated weights that round to what they would without the adapter

    def __str__(self) -> str:
        return f"an error of {self.relative_error:.1%} of the update, and {self.updates_lost:.1%} of its entries vanish"


@torch.no_grad()
def measure_drift(model: Decoder, dtype: torch.dtype) -> Drift:
    error = size = lost = updated = 0.0
    for projection, _ in projections(model):
        if isinstance(lora := projection.lora, Lora):
            update = lora.blocks() @ lora.a
            merged, touched = projection.weight + update, update != 0
            rounded = merged.to(dtype)
            error += (rounded - merged)[touched].square().sum().item()
            size += update.square().sum().item()
            lost += ((rounded == projection.weight.to(dtype)) & touched).sum().item()
            updated += touched.sum().item()
    return Drift((error / size) ** 0.5, lost / updated) if size else Drift(0.0, 0.0)


def _code(text: str) -> str:
    """Markdown that shows `text` as it is, whatever backticks it holds."""
    fence = "```" if "\n" in text else "`"
    while fence in text:
        fence += "`"
    return f"{fence}text\n{text}\n{fence}" if "\n" in text else f"{fence}{text}{fence}"


def _card(model: Model, dtype: str, drift: Drift | None) -> str:
    recorded, name = model.recorded_prompting, model.source.name
    has_languages = bool(recorded.get("src_lang") and recorded.get("tgt_lang"))
    settings = PromptSettings.checked(recorded | ({} if has_languages else {"src_lang": "en", "tgt_lang": "de"}))
    # With a small budget the placeholders themselves would be cut.
    prompter = prompter_for(settings.model_copy(update={"context_tokens": 1000}), model.tokenizer)
    texts = ("{context}", "{earlier translations}"), ("{source}", None), ("{later source text}", None)
    example = place_in_documents(Segment("", src, ref) for src, ref in texts)[1]

    # A folder's path means nothing to the card's readers, and may be private.
    base = Path(name).resolve().name if Path(name).is_dir() else name
    merged = " with a LoRA adapter merged in float32" if model.adapter else ""
    origin = f"{_code(base)}{merged}, saved in {dtype}."
    unknown = "The training prompts were not recorded. These are CPL's defaults, shown for English to German.\n"
    before = "" if settings.source_before is None else f" (at most {settings.source_before})"
    least, stride = settings.context_tokens, settings.context_stride
    in_strides = f"at the start by the largest multiple of {stride} tokens that leaves at least {least}"
    return _CARD.format(
        title="{src_lang} to {tgt_lang} translation".format(**prompter.languages())
        if has_languages
        else "A translation model",
        origin=origin + (f" Rounding added {drift}." if drift else ""),
        caveat="" if has_languages else unknown,
        stop_ids=sorted(model.tokenizer.stop_ids),
        unit=settings.unit,
        context=f"the document's preceding source {settings.unit}s{before}",
        separator=json.dumps(prompter.wording.separator),
        cut=in_strides if stride else f"to the last {least} tokens",
        **{condition: _code(prompter.prompt(example, condition)) for condition in CONDITIONS},
    )


def write_merged(model: Model, folder: Path, type_name: str) -> Drift | None:
    """`model` is in float32, on one rank."""
    dtype, drift = getattr(torch, type_name), None
    if model.adapter and dtype != torch.float32:
        drift = measure_drift(model.loaded.unmerged(), dtype)
    merged = model.loaded.for_inference()
    if not all(weight.to(dtype).isfinite().all() for weight in merged.parameters()):
        raise UserError(f"the merged weights are not all finite in {type_name}")
    write_model(folder, merged, model.tokenizer, dtype, model.ranks)
    Notes(model.recorded_prompting).write(folder)
    write_lines(folder / "README.md", [_card(model, type_name, drift)])
    return drift
