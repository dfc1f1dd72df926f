"""A wording of the prompts, as a user's TOML file gives it and as an adapter records it."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from cplcore.runtime.errors import UserError, did_you_mean, first_problem
from cplcore.runtime.text import read_toml

LANGUAGE_FIELDS = {"src_lang", "tgt_lang", "src_code", "tgt_code"}
OWN_FIELDS = {"src", "context", "unit", *LANGUAGE_FIELDS}  # any other is a column of the row
_LITERAL_BRACES = "a field is a name in braces, such as {src}; write {{ and }} for braces themselves"


@cache
def _parts(template: str) -> list[tuple[str, str | None]]:
    """Each stretch of text, and the name of the field after it."""
    try:
        parsed = list(Formatter().parse(template))
    except ValueError:
        raise ValueError(f"a brace is not closed: {_LITERAL_BRACES}") from None
    for _, name, format_spec, conversion in parsed:
        if name is not None and (format_spec or conversion or not name[:1].isalnum()):
            raise ValueError(f"{'{' + name[:20]}... is no field: {_LITERAL_BRACES}")
    return [(text, name) for text, name, _, _ in parsed]


def field_names(template: str | None) -> list[str]:
    return [name for _, name in _parts(template or "") if name]


def filled(template: str, value_of: Callable[[str], str]) -> str:
    """In one pass, so that braces in a value stay text."""
    return "".join(text + (value_of(name) if name else "") for text, name in _parts(template))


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
        needed = [("sent", "src", sent), *([("ctx", "src", ctx), ("ctx", "context", ctx)] * (self.ctx is not None))]
        for key, name, present in needed:
            if name not in present:
                raise ValueError(f"{key!r} lacks {{{name}}}")
        from_rows = {*sent, *ctx} - OWN_FIELDS
        for name in self.defaults:
            if name not in from_rows:
                raise ValueError(
                    f"[defaults] has {name!r}, which no prompt takes from a row{did_you_mean(name, from_rows)}"
                )
        return self


def read_prompt_file(path: Path) -> Wording:
    table = read_toml(path)
    for key in table:
        if key not in Wording.model_fields:
            known = did_you_mean(key, Wording.model_fields) or f"; the keys are {', '.join(Wording.model_fields)}"
            raise UserError(f"{path}: unknown key {key!r}{known}")
    try:
        return Wording.model_validate(table)
    except ValidationError as error:
        raise UserError(f"{path}: {first_problem(error)}") from None
