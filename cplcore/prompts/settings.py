"""How a model is prompted, and under which conditions."""

from pathlib import Path
from typing import Any, Literal, Self, get_args

from cplcore.corpus.settings import Languages
from cplcore.prompts.prompt_file import Wording, read_prompt_file
from cplcore.runtime.errors import UserError
from cplcore.runtime.settings import Count, File, PresetSettings, Settings, option

Condition = Literal["sent", "ctx"]
CONDITIONS: tuple[Condition, ...] = get_args(Condition)


class PromptSettings(PresetSettings, Languages):
    """Prompts (default: as the adapter was trained)"""

    prompts: Literal["paper", "released", "alpaca"] = option("paper", "wording of the prompts")
    prompt_file: File | Wording | None = option(None, "your own wording, as a TOML file, in place of --prompts")
    unit: Literal["sentence", "paragraph"] = option("sentence", "what the prompts call a segment")
    context_tokens: Count = option(256, "tokens of preceding text in a ctx prompt, for each language", ge=0)
    context_stride: Count = option(
        0, "move the source context's start this many tokens at a time, so it holds up to as many more; 0: off", ge=0
    )
    source_before: Count | None = option(
        None, "preceding source segments in a ctx prompt (default: all that fit)", ge=0
    )
    target_before: Count = option(0, "preceding translations in a ctx prompt", ge=0)
    source_after: Count = option(0, "following source segments in a ctx prompt", ge=0)
    chat_template: bool = option(True, "wrap prompts in the model's chat template, where it has one")

    @property
    def _names_a_wording(self) -> bool:
        """A preset sets `prompts` too, but only to choose between the paper's two."""
        given = self.model_fields_set
        return "prompts" in given and not ("preset" in given and self.prompts == self.preset)

    def _check(self) -> None:
        if self.prompt_file and self._names_a_wording:
            raise UserError("give --prompts or --prompt-file, not both")

    def after(self, recorded: dict[str, Any]) -> Self:
        """With what a model recorded wherever the user said nothing, and with a prompt file read."""
        settings = self.with_defaults(recorded | ({"prompt_file": None} if self._names_a_wording else {}))
        if isinstance(settings.prompt_file, Path):
            return settings.model_copy(update={"prompt_file": read_prompt_file(settings.prompt_file)})
        return settings


# What an adapter records, so that it is later prompted as it was trained.
RECORDED_PROMPTING = PromptSettings.model_fields.keys() - {"preset"}


class ConditionSettings(Settings):
    """Conditions"""

    condition: Literal["sent", "ctx", "both"] | None = option(
        None, "translate sentences alone, with context, or both (default: both, where the corpus has documents)"
    )

    def includes(self, condition: str) -> bool:
        return self.condition in (None, "both", condition)
