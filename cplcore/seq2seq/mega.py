"""MEGA (Ma et al., 2023): one gated head of attention, whose queries and keys read a damped moving average.

A channel has several averages, h_t = alpha beta x_t + (1 - alpha delta) h_(t-1), and gives their sum weighted by eta.
Unrolled, that is a convolution. The authors' code adds to their equations omega x_t, a backward average in the
encoder, and the sublayer that reads the source.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpl_kernels._common.backends import Kernels
from cplcore.model.network import Projection
from cplcore.seq2seq.config import EncoderDecoderConfig, MegaSizes
from cplcore.seq2seq.sight import Sight
from cplcore.seq2seq.sublayers import ReadsSource, Sublayer, Surroundings

MEGA_DEVIATION = 0.02  # of most weights at the start


class _MovingAverage(nn.Module):
    def __init__(self, size: int, averages: int, causal: bool) -> None:
        super().__init__()
        shape = size * (1 if causal else 2), averages  # forward in time, then backward
        self.alpha, self.delta, self.beta, self.eta = (nn.Parameter(torch.empty(shape)) for _ in range(4))
        self.omega = nn.Parameter(torch.empty(size))

    def initialise(self) -> None:
        for weight, deviation in ((self.alpha, 0.2), (self.delta, 0.2), (self.eta, 1.0), (self.omega, 1.0)):
            weight.normal_(0, deviation)
        self.beta.normal_(1, MEGA_DEVIATION)[:, 1::2] -= 2  # signs that alternate keep the sum small

    def forward(self, x: Tensor, around: Surroundings) -> Tensor:
        wide, reach = torch.promote_types(x.dtype, torch.float32), around.own.reach
        alpha, delta = self.alpha.to(wide).sigmoid(), self.delta.to(wide).sigmoid()
        decays = (torch.log1p(-alpha * delta)[:, :, None] * torch.arange(reach + 1, device=x.device)).exp()
        by_distance = torch.einsum("cal,ca->lc", decays, alpha * self.beta * self.eta) * self.eta.shape[1] ** -0.5
        earlier, *later = by_distance.split(x.shape[1], 1)
        taps = F.pad(earlier.flip(0), (0, 0, 0, reach)) + (F.pad(later[0], (0, 0, reach, 0)) if later else 0)
        return F.silu(around.own.convolve(around.with_earlier(x), taps) + self.omega * x)


class _GatedHead(Sublayer):
    def __init__(self, config: EncoderDecoderConfig, name: str, value_size: int) -> None:
        super().__init__(config, f"{name}_layer_norm")
        self.offset_bias = nn.Parameter(torch.empty(2 * config.max_positions - 1))
        self.out = Projection(value_size, {f"{name}.out_proj": config.hidden_size}, True)

    def initialise(self) -> None:
        self.offset_bias.normal_(0, MEGA_DEVIATION)

    def attend(self, sight: Sight | None, q: Tensor, rows: Tensor, reset: Tensor, around: Surroundings) -> Tensor:
        assert sight
        rate = around.inner_dropout.attention
        mixed = sight.biased(self.offset_bias[:, None]).attend(q, rows, 1, q.shape[1] ** -0.5, rate)
        return self.out(mixed * F.silu(reset), around.kernels.lora)

    def blend(self, x: Tensor, candidate: Tensor, gate: Tensor, around: Surroundings) -> Tensor:
        return self.norm(x.lerp(F.dropout(F.silu(candidate), around.dropout), gate.sigmoid()))


class MegaAttention(_GatedHead):
    def __init__(self, config: EncoderDecoderConfig, sizes: MegaSizes, causal: bool) -> None:
        super().__init__(config, "self_attn", sizes.value)
        size = config.hidden_size
        self.average = _MovingAverage(size, sizes.averages, causal)
        self.values = Projection(size, {"self_attn.v_proj": sizes.value}, True)
        parts = {"z_proj": sizes.shared, "reset_proj": sizes.value, "update_proj": size, "skip_proj": size}
        self.of_average = Projection(size, {f"self_attn.{name}": rows for name, rows in parts.items()}, True)
        # For the queries, then for the keys.
        self.scales, self.shifts = (nn.Parameter(torch.empty(2, sizes.shared)) for _ in range(2))

    def initialise(self) -> None:
        super().initialise()
        self.scales.normal_(0, MEGA_DEVIATION)
        self.shifts.zero_()

    def forward(self, x: Tensor, around: Surroundings) -> Tensor:
        lora, averaged = around.kernels.lora, F.dropout(self.average(x, around), around.dropout)
        shared, reset, gate, skip = self.of_average(averaged, lora).split(list(self.of_average.parts.values()), 1)
        q, k = torch.addcmul(self.shifts, F.silu(shared)[:, None], self.scales).unbind(1)
        rows = around.with_earlier(torch.cat([k, F.silu(self.values(x, lora))], 1), column=x.shape[1])
        return self.blend(x, skip + self.attend(around.own, q, rows, reset, around), gate, around)


class MegaCrossAttention(_GatedHead, ReadsSource):
    def __init__(self, config: EncoderDecoderConfig, sizes: MegaSizes) -> None:
        super().__init__(config, "encoder_attn", size := config.hidden_size)
        self.shared_size = sizes.shared
        own = {"encoder_attn.q_proj": sizes.shared, "encoder_attn.reset_proj": size, "encoder_attn.update_proj": size}
        self.queries = Projection(size, own, True)
        self.keys_and_values = Projection(
            size, {"encoder_attn.k_proj": sizes.shared, "encoder_attn.v_proj": size}, True
        )

    def of_source(self, encoded: Tensor, kernels: Kernels) -> Tensor:
        k, v = super().of_source(encoded, kernels).tensor_split([self.shared_size], 1)
        return torch.cat([k, F.silu(v)], 1)

    def forward(self, x: Tensor, around: Surroundings) -> Tensor:
        q, reset, gate = self.queries(x, around.kernels.lora).split(list(self.queries.parts.values()), 1)
        return self.blend(x, self.attend(around.source, q, self.source_rows(around), reset, around), gate, around)
