"""The arithmetic that a pass needs, which is what MFU counts. Masked scores, zeros and recomputation are not in it."""

from cplcore.model.decoder import Decoder, Projection
from cplcore.model.lora import Lora
from cplcore.model.packing import PackedBatch


def useful_flops(model: Decoder, batch: PackedBatch) -> int:
    """Forward and backward. A product is run once forward, and once more for each side that wants a gradient."""
    config, rows, scored = model.config, len(batch.tree.tokens), len(batch.targets)
    trains_base, first, last = model.head.requires_grad, model.layers[0], model.layers[-1]
    multiplications = (2 + trains_base) * model.head.numel() * scored
    for layer in model.layers:
        for projection in (module for module in layer.children() if isinstance(module, Projection)):
            trains_input = trains_base or projection is not first.qkv
            a_row = (1 + trains_input + trains_base) * projection.weight.numel()
            if isinstance(lora := projection.lora, Lora):
                adapted = sum(own.stop - own.start for own in lora.rows.values())
                a_row += (2 + trains_input) * lora.a.numel() + 3 * adapted * lora.rank
            multiplications += a_row * (scored if layer is last and projection is not last.qkv else rows)
    multiplications += 2 * 3 * len(model.layers) * config.num_attention_heads * config.head_dim * batch.visible_keys
    return 2 * multiplications
