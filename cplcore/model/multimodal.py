"""The text model inside a multimodal checkpoint or adapter. Text never passes through the other parts."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_IMAGE_PARTS = r"(.*\.)?(vision_tower|multi_modal_projector)\..*"
# Releases of transformers differ in whether `model.` stands before `language_model.`, after it, or both.
_TEXT_MODEL = re.compile(r"^(base_model\.model\.)?(?:model\.)?language_model\.(?:model\.)?(lm_head\.)?")


def is_multimodal(raw: dict[str, Any]) -> bool:
    return raw.get("model_type") == "gemma3"


def text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """The config.json that the text model would have on its own."""
    if not is_multimodal(raw):
        return raw
    kept = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "quantization_config")
    outer = {key: raw[key] for key in kept if raw.get(key) is not None}
    names = [name.replace("ForConditionalGeneration", "ForCausalLM") for name in raw.get("architectures") or ()]
    return raw["text_config"] | outer | {"model_type": "gemma3_text", "architectures": names or ["Gemma3ForCausalLM"]}


def text_part(by_name: Mapping[str, _Value]) -> dict[str, _Value]:
    """A checkpoint's or an adapter's tensors, under the names that the text model would have on its own."""
    return {
        _TEXT_MODEL.sub(lambda found: (found[1] or "") + (found[2] or "model."), name): value
        for name, value in by_name.items()
        if not re.fullmatch(_IMAGE_PARTS, name)
    }


def as_multimodal_adapter(
    config: dict[str, Any], tensors: dict[str, _Value]
) -> tuple[dict[str, Any], dict[str, _Value]]:
    """PEFT's config and tensors for the whole model, whose image encoder also has a `q_proj`."""

    def renamed(name: str) -> str:
        return name.replace("model.layers.", "model.language_model.layers.")

    own = {"target_modules": list(map(renamed, config["target_modules"])), "exclude_modules": _IMAGE_PARTS}
    return config | own, {renamed(name): tensor for name, tensor in tensors.items()}
