"""The wording of the prompts, as a user's TOML file gives it and as an adapter records it.

`settings.py` imports this file, so it must stay quick to import, and cannot use the settings.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Self

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from cplcore.runtime.errors import UserError, did_you_mean
from cplcore.runtime.text import read_toml, validated

LANGUAGE_FIELDS = {"src_lang", "tgt_lang", "src_code", "tgt_code"}
BUILT_IN_FIELDS = {"src", "context", "unit", *LANGUAGE_FIELDS}  # any other is a column of the row
_LITERAL_BRACES = "a field is a name in braces, such as {src}; write {{ and }} for braces themselves"


@cache
def _parse(template: str) -> list[tuple[str, str | None]]:
    """Return each stretch of literal text, with the name of the field after it."""
    try:
        parsed = list(Formatter().parse(template))
    except ValueError:
        raise ValueError(f"a brace is not closed: {_LITERAL_BRACES}") from None
    for _, name, format_spec, conversion in parsed:
        if name is not None and (format_spec or conversion or not name[:1].isalnum()):
            raise ValueError(f"{'{' + name[:20]}... is no field: {_LITERAL_BRACES}")
    return [(text, name) for text, name, _, _ in parsed]


def field_names(template: str | None) -> list[str]:
    return [name for _, name in _parse(template or "") if name]


def fill_fields(template: str, value_of: Callable[[str], str]) -> str:
    """Replace each field by its value. It takes one pass, so that braces in a value stay text."""
    return "".join(text + (value_of(name) if name else "") for text, name in _parse(template))


class Wording(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    sent: str
    ctx: str | None = None
    system: str | None = None
    separator: str = "\n"  # between the sentences of the context
    defaults: dict[str, str] = {}  # for the rows that lack a field

    @field_validator("sent", "ctx", "system")
    @classmethod
    def _check_syntax(cls, template: str | None) -> str | None:
        if "ref" in field_names(template):
            raise ValueError("{ref} is the answer, and has no place in the prompt")
        return template

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        sent, ctx = (field_names(self.system) + field_names(template) for template in (self.sent, self.ctx))
        if "context" in sent:
            raise ValueError("{context} belongs in 'ctx' alone")
        if "src" not in sent:
            raise ValueError("'sent' lacks {src}")
        for name in ("src", "context"):
            if self.ctx is not None and name not in ctx:
                raise ValueError(f"'ctx' lacks {{{name}}}")
        row_fields = {*sent, *ctx} - BUILT_IN_FIELDS
        for name in self.defaults:
            if name not in row_fields:
                raise ValueError(
                    f"[defaults] has {name!r}, which no prompt takes from a row{did_you_mean(name, row_fields)}"
                )
        return self


def read_prompt_file(path: Path) -> Wording:
    table = read_toml(path)
    for key in table:
        if key not in Wording.model_fields:
            hint = did_you_mean(key, Wording.model_fields) or f"; the keys are {', '.join(Wording.model_fields)}"
            raise UserError(f"{path}: unknown key {key!r}{hint}")
    return validated(Wording, table, str(path))
