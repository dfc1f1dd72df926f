"""A decoder's arithmetic and activations. Tests hold them against the operators and allocations of real steps."""

from cplcore.model.config import ModelConfig
from cplcore.model.lora import Lora, lora_modules
from cplcore.model.network import Network, Projection
from cplcore.model.packing import PackedBatch


def useful_flops(model: Network, config: ModelConfig, batch: PackedBatch) -> int:
    """A product is run once forward, and once more for each side that wants a gradient."""
    rows, scored = batch.size, len(batch.targets)
    trains_base, last = model.head.requires_grad, model.layers[-1]
    after_trained = trains_base  # no gradient goes back past the first trained weight
    multiplications = (2 + trains_base) * model.head.numel() * scored
    for layer in model.layers:
        trains_layer_input = after_trained
        for projection in (module for module in layer.children() if isinstance(module, Projection)):
            trains_input = trains_layer_input if config.parallel_mlp and projection is layer.gate_up else after_trained
            a_row = (1 + trains_input + trains_base) * projection.weight.numel()
            if isinstance(lora := projection.lora, Lora):
                adapted = sum(own.stop - own.start for own in lora.rows.values())
                a_row += (2 + trains_input) * lora.a.numel() + 3 * adapted * lora.rank
                after_trained = True
            multiplications += a_row * (scored if layer is last and projection is not last.qkv else rows)
    visible = sum(batch.visible_keys(config.attention_of(number)["window"]) for number in range(len(model.layers)))
    multiplications += 2 * 3 * config.num_attention_heads * config.head_dim * visible
    return 2 * multiplications


def activations(model: Network, config: ModelConfig, dropout: float) -> int:
    low_ranks = sum(len(lora.a) for lora in lora_modules(model.layers[0]))
    hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    qk = (heads + config.num_key_value_heads) * config.head_dim
    # The norms' inputs and outputs; Q, K and V before and after RoPE, and attention's output; the MLP's three.
    norms = 2 if config.parallel_mlp else 6 if config.output_norms else 4
    layer = norms * hidden + 3 * qk + 3 * inner + 2 * heads + low_ranks
    layer += inner if model.kernels.swiglu == "torch" else 0
    layer += norms // 2 * hidden if model.kernels.norm == "torch" else 0
    layer += qk if model.kernels.rope == "torch" and config.qk_norm else 0
    if dropout and model.kernels.lora == "torch":  # autograd keeps each target's masked input, and its mask
        layer += 3 * sum(lora.a.numel() // lora.rank for lora in lora_modules(model.layers[0])) // 2
    kept = hidden if model.activation_checkpointing else layer
    return kept * len(model.layers) + 2 * layer
