"""LightConv (Wu et al., 2019), in place of self-attention: a short window whose weights sum to one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cplcore.model.network import Projection
from cplcore.seq2seq.config import EncoderDecoderConfig, Stack
from cplcore.seq2seq.sublayers import Sublayer, Surroundings


class LightConv(Sublayer):
    def __init__(self, config: EncoderDecoderConfig, stack: Stack, number: int, causal: bool) -> None:
        super().__init__(config, "conv_layer_norm")
        size, window = config.hidden_size, stack.windows[number]
        self.before = window - 1 if causal else window // 2
        self.gated_input = Projection(size, {"conv.in_proj": 2 * size}, True)
        self.window_logits = nn.Parameter(torch.empty(stack.heads, window))  # a head's channels share them
        self.out = Projection(size, {"conv.out_proj": size}, True)

    def initialise(self) -> None:
        nn.init.xavier_uniform_(self.window_logits[:, None])

    def update(self, x: Tensor, around: Surroundings) -> Tensor:
        rates, reach, (heads, window) = around.inner_dropout, around.own.reach, self.window_logits.shape
        gated = F.glu(self.gated_input(F.dropout(x, rates.convolution_input), around.kernels.lora))
        weights = F.dropout(self.window_logits.softmax(1), rates.convolution)
        # Where the window reaches farther than any key, the padding is negative, and cuts it.
        taps = F.pad(weights, (reach - self.before, reach - (window - 1 - self.before)))
        mixed = around.own.convolve(around.with_earlier(gated), taps.T.repeat_interleave(x.shape[1] // heads, 1))
        return self.out(mixed, around.kernels.lora)
