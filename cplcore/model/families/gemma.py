"""Gemma 2 (Tower+, GemmaX2), which caps its scores and logits, and Gemma 3 (TranslateGemma), which norms Q and K.

A multimodal Gemma 3 is loaded as its text model alone.
"""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import PositiveInt, TypeAdapter
from torch import Tensor

from cplcore.model.families.keys import attention_biases, or_defaults, require_values, sliding_windows
from cplcore.model.rope import read_rope


def _shared_fields(raw: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Return the fields that Gemma 2 and 3 share. Sizes have defaults, since a multimodal config leaves them out."""
    require_values(raw, hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention=False)
    sizes = or_defaults(raw, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, **defaults)
    sizes |= or_defaults(raw, query_pre_attn_scalar=256)
    sizes = TypeAdapter(dict[str, PositiveInt]).validate_python(sizes)  # before the arithmetic below
    return {
        **sizes,
        **or_defaults(raw, num_attention_heads=8, num_key_value_heads=4, head_dim=256, tie_word_embeddings=True),
        **attention_biases(raw),
        "activation": "gelu_pytorch_tanh",
        "norm_style": "offset",
        "output_norms": True,
        "embedding_scale": sizes["hidden_size"] ** 0.5,
        "attention_scale": sizes["query_pre_attn_scalar"] ** -0.5,
    }


def gemma2_fields(raw: dict[str, Any]) -> dict[str, Any]:
    require_values(raw, rope_scaling=None)
    fields = _shared_fields(raw, vocab_size=256_000, max_position_embeddings=8192)
    caps = or_defaults(raw, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    return fields | caps | sliding_windows(raw | fields, lambda layer: layer % 2 == 0)


def gemma3_fields(raw: dict[str, Any]) -> dict[str, Any]:
    require_values(raw, attn_logit_softcapping=None, final_logit_softcapping=None)
    fields = _shared_fields(raw, vocab_size=262_208, max_position_embeddings=131_072)
    return {
        **fields,
        **sliding_windows(raw | fields, lambda layer: (layer + 1) % raw.get("sliding_window_pattern", 6) != 0),
        "qk_norm": True,
        "rope_style": "offset",
        "rope": read_rope(raw | fields, default_theta=1e6),
        "sliding_rope": {"rope_theta": raw.get("rope_local_base_freq", 1e4)},
    }


# ---- The text model of a multimodal Gemma 3 ----

_IMAGE_PARTS = r"(.*\.)?(vision_tower|multi_modal_projector)\..*"
# Releases of transformers differ in whether `model.` stands before `language_model.`, after it, or both.
_TEXT_MODEL = re.compile(r"^(base_model\.model\.)?(?:model\.)?language_model\.(?:model\.)?(lm_head\.)?")


def is_multimodal(raw: dict[str, Any]) -> bool:
    return raw.get("model_type") == "gemma3"


def text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Return the config.json that the text model would have alone."""
    if not is_multimodal(raw):
        return raw
    kept = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "quantization_config")
    outer = {key: raw[key] for key in kept if raw.get(key) is not None}
    names = [name.replace("ForConditionalGeneration", "ForCausalLM") for name in raw.get("architectures") or ()]
    return raw["text_config"] | outer | {"model_type": "gemma3_text", "architectures": names or ["Gemma3ForCausalLM"]}


def text_part(by_name: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a checkpoint's or an adapter's text tensors, under the names that the text model would have alone."""
    return {
        _TEXT_MODEL.sub(lambda match: (match[1] or "") + (match[2] or "model."), name): value
        for name, value in by_name.items()
        if not re.fullmatch(_IMAGE_PARTS, name)
    }


def as_multimodal_adapter(
    config: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return PEFT's config and tensors for the whole model. Its image encoder also has a `q_proj`, to exclude."""

    def renamed(name: str) -> str:
        return re.sub(r"model\.(?=layers\.|embed_tokens|norm\.)", "model.language_model.", name)

    targets: dict[str, Any] = {
        "target_modules": list(map(renamed, config["target_modules"])),
        "exclude_modules": _IMAGE_PARTS,
    }
    if indices := config.get("trainable_token_indices"):
        targets["trainable_token_indices"] = {renamed(name): ids for name, ids in indices.items()}
    return config | targets, {renamed(name): tensor for name, tensor in tensors.items()}
