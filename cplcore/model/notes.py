"""cpl.json, which lies beside an adapter or a model that we trained, and says how it was prompted."""

from pathlib import Path
from typing import Any, NamedTuple

from cplcore.prompts.settings import RECORDED_PROMPTING, PromptSettings
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import write_json
from cplcore.runtime.text import optional_json_object, validated

NOTES_FILE = "cpl.json"
NOTES_VERSION = 1


class Notes(NamedTuple):
    prompting: dict[str, Any]
    base_fingerprint: str | None = None

    @classmethod
    def read(cls, folder: Path) -> "Notes":
        notes = optional_json_object(path := folder / NOTES_FILE)
        if notes.get("format_version", NOTES_VERSION) != NOTES_VERSION:
            raise UserError(f"{path}: written by a newer CPL (format {notes['format_version']})")
        prompting = {name: value for name, value in notes.items() if name in RECORDED_PROMPTING}
        return cls(validated(PromptSettings, prompting, str(path)).given(PromptSettings), notes.get("base_fingerprint"))

    def write(self, folder: Path) -> None:
        notes = {"format_version": NOTES_VERSION, **self.prompting, "base_fingerprint": self.base_fingerprint}
        write_json(folder / NOTES_FILE, {key: value for key, value in notes.items() if value is not None})
