"""A model's prompts, for another program to decode."""

from collections.abc import Mapping, Sequence
from typing import Any

from cplcore.corpus.corpus import place_in_documents
from cplcore.corpus.formats.segment import Direction, Fields, Segment
from cplcore.corpus.settings import Languages
from cplcore.model.model import Model
from cplcore.prompts.tokens import as_messages
from cplcore.runtime.errors import UserError


def build_prompt(
    model: Model,
    sentence: str,
    context: Sequence[str] | None = None,
    *,
    translations: Sequence[str] = (),
    following: Sequence[str] = (),
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    fields: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """The chat messages with which `translate` would ask for this sentence. No weights are read.

    `context` is the document's earlier sentences, from its first on; None asks for the sentence alone. `translations`
    of those and the `following` sentences count for a model that was trained with them. `fields` fill a prompt file's.
    """
    if any(isinstance(texts, str) for texts in (context, translations, following)):
        raise TypeError("context, translations and following are lists of sentences, not strings")
    if not model.source.config.follows_instructions:
        raise UserError("an encoder-decoder takes no chat messages; the README.md of its export shows what it reads")
    earlier = list(context or ())
    if len(translations) != len(earlier) and (translations or model.prompting.target_before):
        raise UserError(f"give a translation for each of the {len(earlier)} sentences of the context")
    direction = Direction(**Languages.checked({"src_lang": src_lang, "tgt_lang": tgt_lang}).languages)
    document = [
        *(Segment("1", src, translations[number] if translations else None) for number, src in enumerate(earlier)),
        Segment("1", sentence, None, direction=direction, fields=Fields("`fields`", (fields or {}).items())),
        *(Segment("1", src, None) for src in following),
    ]
    placed = place_in_documents(document)[len(earlier)]
    return as_messages(model.prompter.prompt(placed, "sent" if context is None else "ctx"))
