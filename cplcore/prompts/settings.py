"""How a model is prompted, and under which conditions."""

from typing import Literal, get_args

from cplcore.corpus.settings import Languages
from cplcore.runtime.settings import Count, PresetSettings, Settings, option

Condition = Literal["sent", "ctx"]
CONDITIONS: tuple[Condition, ...] = get_args(Condition)


class PromptSettings(PresetSettings, Languages):
    """Prompts (default: as the adapter was trained)"""

    prompts: Literal["paper", "released", "alpaca"] = option("paper", "wording of the prompts")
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


# What an adapter records, so that it is later prompted as it was trained.
RECORDED_PROMPTING = PromptSettings.model_fields.keys() - {"preset"}


class ConditionSettings(Settings):
    """Conditions"""

    condition: Literal["sent", "ctx", "both"] | None = option(
        None, "translate sentences alone, with context, or both (default: both, where the corpus has documents)"
    )

    def includes(self, condition: str) -> bool:
        return self.condition in (None, "both", condition)
