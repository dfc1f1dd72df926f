"""Gemma 2 (Tower+, GemmaX2), which caps its scores and logits, and Gemma 3 (TranslateGemma), which norms Q and K."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from cplcore.model.families.keys import attention_biases, or_defaults, require_values, sizes_or_defaults, windows
from cplcore.model.rope import read_rope


def _gemma(raw: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """The config of a multimodal Gemma 3 leaves out even sizes."""
    require_values(raw, hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention=False)
    sizes = sizes_or_defaults(raw, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, **defaults)
    (scalar,) = sizes_or_defaults(raw, query_pre_attn_scalar=256).values()
    return {
        **sizes,
        **or_defaults(raw, num_attention_heads=8, num_key_value_heads=4, head_dim=256, tie_word_embeddings=True),
        **attention_biases(raw),
        "activation": "gelu_pytorch_tanh",
        "norm_style": "offset",
        "output_norms": True,
        "embedding_scale": sizes["hidden_size"] ** 0.5,
        "attention_scale": scalar**-0.5,
    }


def gemma2_fields(raw: dict[str, Any]) -> dict[str, Any]:
    require_values(raw, rope_scaling=None)
    own = _gemma(raw, vocab_size=256_000, max_position_embeddings=8192)
    caps = or_defaults(raw, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    return own | caps | windows(raw | own, lambda layer: layer % 2 == 0)


def gemma3_fields(raw: dict[str, Any]) -> dict[str, Any]:
    require_values(raw, attn_logit_softcapping=None, final_logit_softcapping=None)
    own = _gemma(raw, vocab_size=262_208, max_position_embeddings=131_072)
    return {
        **own,
        **windows(raw | own, lambda layer: (layer + 1) % raw.get("sliding_window_pattern", 6)),
        "qk_norm": True,
        "rope_style": "offset",
        "rope": read_rope(raw | own, usual_theta=1e6),
        "sliding_rope": {"rope_theta": raw.get("rope_local_base_freq", 1e4)},
    }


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
