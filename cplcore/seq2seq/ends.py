"""What stands before and after a stack's layers: positions, and norms."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpl_kernels.attention import send
from cplcore.seq2seq.config import EncoderDecoderConfig, Stack
from cplcore.seq2seq.sight import Sight
from cplcore.seq2seq.sublayers import Surroundings, named_norm


def _table(name: str, rows: int, size: int) -> nn.Linear:
    table = nn.Linear(size, rows, bias=False)  # nn.Embedding's first draw is slow to import on the meta device
    table.parts = {name: rows}  # type: ignore[assignment]
    return table


def _buckets(offsets: Tensor, count: int, farthest: int, causal: bool) -> Tensor:
    """T5's: half are for single distances, and the others grow geometrically. An encoder has such for each side."""
    count, distances = (count, (-offsets).clamp(min=0)) if causal else (count // 2, offsets.abs())
    single = count // 2
    far = single + ((distances / single).log() / math.log(farthest / single) * (count - single)).long()
    return distances.where(distances < single, far.clamp(max=count - 1)) + count * (offsets > 0) * (not causal)


class Ends(nn.Module):
    def __init__(self, config: EncoderDecoderConfig, stack: Stack, causal: bool) -> None:
        super().__init__()
        self.config, self.causal = config, causal
        if config.positions == "learned":
            self.table = _table("embed_positions", config.first_position + config.max_positions, config.hidden_size)
        elif config.positions == "buckets":
            self.table = _table("block.0.layer.0.SelfAttention.relative_attention_bias", config.buckets, stack.heads)
        self.first_norm = named_norm(config, "layernorm_embedding") if config.embedding_norm else nn.Identity()
        last_name = "final_layer_norm" if config.like_t5 else "layer_norm"
        self.last_norm = named_norm(config, last_name) if config.pre_norm else nn.Identity()

    def _waves(self, positions: Tensor) -> Tensor:
        half = self.config.hidden_size // 2
        steps = half - (self.config.positions == "fairseq_waves")
        angles = positions[:, None] * (torch.arange(half, device=positions.device) * -(math.log(1e4) / steps)).exp()
        return torch.cat([angles.sin(), angles.cos()], 1)

    def begin(self, x: Tensor, positions: Tensor, dropout: float) -> Tensor:
        config = self.config
        x, positions = x * config.embedding_scale, positions + config.first_position
        if config.positions == "learned":
            x = x + F.embedding(positions.clamp(max=len(self.table.weight) - 1), self.table.weight)  # for idle lanes
        elif config.positions.endswith("waves"):
            x = x + self._waves(positions).to(x.dtype)
        return F.dropout(self.first_norm(x), dropout)

    def with_positions(self, sight: Sight) -> Sight:
        """For all the stack's layers."""
        if (config := self.config).positions != "buckets":
            return sight
        # On the host, whose logarithm rounds the same whatever the device.
        buckets = _buckets(
            torch.arange(-sight.reach, sight.reach + 1), config.buckets, config.farthest_bucket, self.causal
        )
        return sight.biased(F.embedding(send(buckets, self.table.weight.device), self.table.weight))

    def end(self, x: Tensor, around: Surroundings) -> Tensor:
        return F.dropout(self.last_norm(x), around.inner_dropout.final)
