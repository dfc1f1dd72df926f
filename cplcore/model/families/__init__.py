"""The model families, by the `model_type` of their config.json. A new one is a module, and a line in `FAMILIES`.

Its function takes the config.json, and gives the fields of `ModelConfig` that are the family's own.
"""

FAMILIES = {
    "llama": "llama:shape",
    "mistral": "mistral:shape",
    "qwen2": "qwen:qwen2_shape",
    "qwen3": "qwen:qwen3_shape",
    "gemma2": "gemma:gemma2_shape",
    "gemma3_text": "gemma:gemma3_shape",
    "cohere": "cohere:cohere_shape",
    "cohere2": "cohere:cohere2_shape",
    "hunyuan_v1_dense": "hunyuan:shape",
}
# What stands before ForCausalLM, where that is not the `model_type`.
CLASS_NAMES = {"gemma3_text": "Gemma3", "hunyuan_v1_dense": "HunYuanDenseV1"}
# These have their functions in `encoder_decoder/families.py`.
ENCODER_DECODERS = {
    "t5": "t5_shape",
    "mt5": "t5_shape",
    "mbart": "mbart_shape",
    "m2m_100": "m2m_shape",
    "marian": "marian_shape",
    "cpl_mega": "mega_shape",
    "cpl_lightconv": "lightconv_shape",
}
