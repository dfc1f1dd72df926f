"""The model families, by the `model_type` of their config.json. A new one is a module, and a line in `FAMILIES`.

Its function takes the config.json, and gives the fields of `ModelConfig` that are the family's own.
"""

FAMILIES = {
    "llama": "llama:shape",
    "mistral": "mistral:shape",
    "qwen2": "qwen:qwen2_shape",
    "qwen3": "qwen:qwen3_shape",
}
