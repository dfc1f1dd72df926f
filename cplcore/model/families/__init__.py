"""The decoder-only families, by the `model_type` of their config.json. A new one is a file, and a line in `FAMILIES`.

A family's function takes the config.json, and returns the fields of `DecoderConfig` in which the family differs.
"""

from cplcore.model.families import cohere, gemma, hunyuan, llama, qwen

FAMILIES = {
    "llama": llama.llama_fields,
    "mistral": llama.mistral_fields,
    "qwen2": qwen.qwen2_fields,
    "qwen3": qwen.qwen3_fields,
    "gemma2": gemma.gemma2_fields,
    "gemma3_text": gemma.gemma3_fields,
    "cohere": cohere.cohere_fields,
    "cohere2": cohere.cohere2_fields,
    "hunyuan_v1_dense": hunyuan.hunyuan_fields,
}
# The name before ForCausalLM in a family's class, where that is not its `model_type`.
CLASS_NAMES = {"gemma3_text": "Gemma3", "hunyuan_v1_dense": "HunYuanDenseV1"}
# The package `seq2seq` reads these.
ENCODER_DECODER_TYPES = "t5", "mt5", "mbart", "m2m_100", "marian", "cpl_mega", "cpl_lightconv"
