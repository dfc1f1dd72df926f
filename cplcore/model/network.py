"""What a decoder and an encoder-decoder both offer: log-probabilities through `PackedPass`, and a `KVCache`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from cpl_kernels import layers, linear_logprobs, nf4
from cpl_kernels._common.backends import Backend, Kernels
from cpl_kernels._common.matmul import Weight
from cpl_kernels.decode import SlotTable
from cpl_kernels.layers.lora import LoraProjection
from cpl_kernels.logprobs import logprobs_with_trained_rows
from cplcore.model.config import NetworkConfig
from cplcore.model.packing import Completion, PackedBatch
from cplcore.model.token_tables import TokenTables
from cplcore.runtime.errors import UserError

# (layer index, queries [N, heads, D], keys [N, kv_heads, D], values [N, kv_heads, D]) -> [N, heads * D]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
Slots = NDArray[np.int64]  # indices into a KV cache

# Under torch.compile these kernels run as PyTorch, which the compiler fuses in its own way.
COMPILED_AWAY = "norm", "rope", "swiglu", "lora"


class Projection(nn.Linear):
    """Linear maps of one input, stacked into one product. `parts` gives each one's checkpoint name and size."""

    scales: Tensor | None  # in NF4, where `weight` holds the codes

    def __init__(self, inputs: int, parts: dict[str, int], bias: bool) -> None:
        super().__init__(inputs, sum(parts.values()), bias)
        self.parts = parts
        self.lora: Any = None  # a `Lora`, which `inject_lora` puts here
        self.packed: Tensor | None = None  # stands for `weight` while a CPU decodes
        self.register_buffer("scales", None, persistent=False)

    def forward(self, x: Tensor, backend: Backend) -> Tensor:  # type: ignore[override]
        weight = self._base_weight(x.dtype, backend)
        if self.lora is None:
            return layers.linear(x, weight, self.bias)
        return layers.lora_linear(x, weight, self.bias, self.lora.weights(), backend)

    def with_lora(self, dtype: torch.dtype, backend: Backend) -> LoraProjection:
        """Return all the weights, for a kernel that fuses this projection with another."""
        return LoraProjection(self._base_weight(dtype, backend), self.bias, self.lora.weights())

    def _base_weight(self, dtype: torch.dtype, backend: Backend) -> Weight:
        if self.scales is not None:
            return partial(nf4.dequantize, self.weight, self.scales, dtype, backend)
        return self.weight if self.packed is None else self.packed

    def use_nf4(self) -> None:
        """Give an empty projection the shapes of NF4."""
        if self.in_features % 2 or any(rows * self.in_features % nf4.BLOCK_SIZE for rows in self.parts.values()):
            raise UserError(f"--quantize nf4 needs whole blocks of 64 weights, which {min(self.parts)} does not have")
        self.scales = self.weight.new_empty(self.weight.numel() // nf4.BLOCK_SIZE, dtype=torch.float32)
        codes = self.weight.new_empty(self.out_features, self.in_features // 2, dtype=torch.uint8)
        self.weight = nn.Parameter(codes, requires_grad=False)


class KVCache(ABC):
    """What a network keeps of the tokens that it has read, in one slot for each. The caller allocates the slots."""

    def __init__(self, network: "Network", slots: int) -> None:
        # Not cleared, because only slots that were written are read.
        depth, *slot_shape = network.config.cache_shape
        self.layers = network.head.new_empty(depth, slots, *slot_shape).unbind()

    @abstractmethod
    def prefill(self, prompts: Sequence[NDArray[np.int32]], slots: Sequence[Slots]) -> None:
        """Read each prompt into its slots."""

    @abstractmethod
    def step(self, tokens: Tensor, table: SlotTable) -> Tensor:
        """Add a token to each sequence, and return their final hidden states."""


class Network(TokenTables):
    layers: nn.ModuleList  # what FSDP gathers one at a time

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        self.kernels = Kernels()
        self.compiled = self.activation_checkpointing = False
        self.dropout = 0.0  # set by `network_dropout`
        self.packed_head: Tensor | None = None  # stands for `head` while a CPU decodes
        self.is_quantized = False  # whether the projections are in NF4
        self.inference_adapter: object = None  # the adapter that is in the network, unchanged by any training

    @classmethod
    def empty(cls, config: NetworkConfig, dtype: torch.dtype = torch.float32, quantized: bool = False) -> Self:
        """Return a frozen network whose weights have shapes, but no memory yet."""
        with torch.device("meta"):
            network = cls(config).to(dtype).requires_grad_(False)
        network.is_quantized = quantized
        for module in network.modules():
            if quantized and isinstance(module, Projection):
                module.use_nf4()
        return network

    @abstractmethod
    def layer_name(self, index: int) -> str:
        """Return a layer's name in a checkpoint."""

    @abstractmethod
    def checkpoint_layout(self) -> Iterator[tuple[Tensor, dict[str, int]]]:
        """Yield each base weight, with the names and row counts of the checkpoint tensors that are stacked in it."""

    @abstractmethod
    def pack(self, completions: Sequence[Completion], device: torch.device) -> PackedBatch:
        """Lay completions out for one forward pass."""

    @abstractmethod
    def scored_hidden_states(self, batch: Any) -> Tensor:
        """Return the final hidden states of the `rows` of a batch from `pack`."""

    @abstractmethod
    def new_cache(self, slots: int) -> KVCache: ...

    @abstractmethod
    def useful_flops(self, batch: Any) -> int:
        """Count a batch's forward and backward FLOPs for MFU: without masked scores, zeros or recomputation."""

    @abstractmethod
    def activations(self, lora_dropout: float) -> int:
        """Count the numbers held for one packed token: what backward keeps, and two layers' worth of temporaries."""


@contextmanager
def network_dropout(network: Network, probability: float, seed: int, pass_id: tuple[int, ...]) -> Iterator[None]:
    """Apply dropout in one forward pass and its backward. Each `pass_id` has other masks; the caller's RNG is kept."""
    device = network.head.device
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=bool(probability)):
        if probability:
            torch.manual_seed(int(np.random.SeedSequence([seed, *pass_id]).generate_state(1, np.uint64)[0]))
        network.dropout = probability
        try:
            yield
        finally:
            network.dropout = 0.0


class PackedPass(nn.Module):
    """A network with its fused head. They are one module, so that FSDP gathers the head while it is in use."""

    def __init__(self, network: Network, label_smoothing: float = 0.0, temperature: float = 1.0) -> None:
        super().__init__()
        self.network, self.label_smoothing, self.temperature = network, label_smoothing, temperature

    def forward(self, batch: PackedBatch) -> Tensor:
        """Return each answer token's log-probability, as float32 [completions, longest answer], padded with zeros."""
        network, indices = self.network, batch.prediction_indices
        network.write_token_rows()
        head: Callable[..., Tensor] = linear_logprobs
        if rows := network.trained_rows("untied_head"):
            head = partial(logprobs_with_trained_rows, ids=rows.ids, rows=rows.values())
        logprobs = head(
            network.scored_hidden_states(batch),
            network.head,
            batch.targets,
            bias=network.head_bias,
            temperature=self.temperature / network.config.logit_scale,
            softcap=network.config.final_logit_softcapping,
            label_smoothing=self.label_smoothing,
            backend=network.kernels.head,
        )
        # A copy, because FSDP hooks the output, and warns about a view.
        return F.pad(logprobs, (0, 1)).gather(0, indices.flatten()).view_as(indices).clone()
