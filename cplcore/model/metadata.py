"""cpl.json, which lies beside an adapter or a model that we trained, and says how it was prompted."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from cplcore.prompts.prompt_file import Wording
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import write_json
from cplcore.runtime.text import optional_json_object, validated
from cplcore.settings import RECORDED_PROMPTING, Direction, PromptSettings

METADATA_FILE = "cpl.json"
METADATA_VERSION = 1


class AdapterMetadata(NamedTuple):
    prompting: dict[str, Any]  # fields of `PromptSettings`
    base_fingerprint: str | None = None  # of the weights that an adapter was trained on
    learned_context: bool = False  # recorded only for a model that follows no instructions

    @classmethod
    def read(cls, folder: Path) -> "AdapterMetadata":
        stored = optional_json_object(path := folder / METADATA_FILE)
        if stored.get("format_version", METADATA_VERSION) != METADATA_VERSION:
            raise UserError(f"{path}: written by a newer CPL (format {stored['format_version']})")
        prompting = {name: value for name, value in stored.items() if name in RECORDED_PROMPTING}
        metadata = cls.from_json(prompting, stored.get("base_fingerprint"), str(path))
        return metadata._replace(learned_context=stored.get("learned_context") is True)

    @classmethod
    def from_json(
        cls, prompting: dict[str, Any], base_fingerprint: str | None, where: str = METADATA_FILE
    ) -> "AdapterMetadata":
        if wording := prompting.get("prompt_file"):  # never a path: a model must not name files for us to read
            prompting = prompting | {"prompt_file": validated(Wording, wording, f"{where}: prompt_file")}
        known = {name: value for name, value in prompting.items() if value is not None}
        return cls(validated(PromptSettings, known, where).given(PromptSettings), base_fingerprint)

    @property
    def direction(self) -> Direction:
        return Direction(*map(self.prompting.get, Direction._fields))

    def write(self, folder: Path) -> None:
        entries = {"format_version": METADATA_VERSION, **self.prompting, "base_fingerprint": self.base_fingerprint}
        entries["learned_context"] = self.learned_context or None
        known = {key: value for key, value in entries.items() if value is not None}
        write_json(folder / METADATA_FILE, to_jsonable_python(known))
