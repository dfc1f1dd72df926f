"""Dense Hunyuan (Hunyuan-MT), which norms Q and K after RoPE."""

from dataclasses import replace
from typing import Any

from cplcore.model.families.keys import attention_biases, or_defaults, require_values
from cplcore.model.rope import read_rope


def hunyuan_fields(raw: dict[str, Any]) -> dict[str, Any]:
    require_values(raw, use_qk_norm=True, use_rotary_pos_emb=True, norm_type="rms", mlp_bias=False)
    require_values(raw, use_cla=False, use_mla=False, add_classification_head=False)
    head_dim = raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"]
    require_values(raw, attention_head_dim=head_dim)
    # Its "dynamic" scaling with an alpha is a fixed, larger theta.
    scaling = dict(raw["rope_scaling"] or {})
    alpha = scaling.pop("alpha", None) if scaling.get("rope_type") == "dynamic" else None
    rope = read_rope(raw | {"rope_scaling": scaling})
    return {
        **or_defaults(raw, rms_norm_eps=1e-5),
        **attention_biases(raw),
        "qk_norm": True,
        "rope_style": "norm_last",
        "rope": replace(rope, rope_theta=rope.rope_theta * (alpha or 1) ** (head_dim / (head_dim - 2))),
    }
