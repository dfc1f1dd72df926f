"""The ways in which the families' layers differ. Each style is compiled as a kernel of its own."""

from typing import Literal

# An RMS norm; one whose gain is 1 + weight (Gemma); one that first subtracts the mean (Cohere).
NormStyle = Literal["plain", "offset", "centred"]
# A head is normed, then its halves turn; the same with an offset norm (Gemma); it is normed after it has turned
# (Hunyuan); it has no norm, and neighbours turn together (Cohere).
RopeStyle = Literal["plain", "offset", "norm_last", "interleaved"]
Activation = Literal["silu", "gelu_pytorch_tanh"]
