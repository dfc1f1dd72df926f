"""What any kind of model offers: answers' log-probabilities through `PackedPass`, and generation through a `Cache`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from cpl_kernels import layers, linear_logprobs
from cpl_kernels._common.backends import Backend, Kernels
from cpl_kernels.decode import SlotTable
from cplcore.model.packing import Completion, PackedBatch
from cplcore.model.shape import Shape
from cplcore.prompts.tokens import Tokens

Rows = NDArray[np.int64]


# Under torch.compile these run as PyTorch, which the compiler fuses in its own way.
COMPILED_AWAY: dict[str, Backend] = {"norm": "torch", "rope": "torch", "swiglu": "torch", "lora": "torch"}


class Projection(nn.Linear):
    """Linear maps of one input, stacked into one product. `parts` gives each one's checkpoint name and size."""

    def __init__(self, inputs: int, parts: dict[str, int], bias: bool) -> None:
        super().__init__(inputs, sum(parts.values()), bias)
        self.parts = parts
        self.lora: Any = None
        self.packed: Tensor | None = None  # stands for `weight` while a CPU decodes

    def forward(self, x: Tensor, backend: Backend) -> Tensor:  # type: ignore[override]
        if self.lora is None:
            return layers.linear(x, self.weight if self.packed is None else self.packed, self.bias)
        return layers.lora_linear(x, self.weight, self.bias, self.lora.low_rank(), backend)


class Cache(ABC):
    """What a network keeps of the tokens that it has read, in a row for each. The caller hands out the rows."""

    def __init__(self, model: "Network", rows: int) -> None:
        # Not cleared, because only rows that were written are read.
        depth, *row = model.config.cache_shape
        self.layers = model.head.new_empty(depth, rows, *row).unbind()

    @abstractmethod
    def prefill(self, prompts: Sequence[Tokens], rows: Sequence[Rows]) -> None:
        """Read each prompt into its rows."""

    @abstractmethod
    def step(self, tokens: Tensor, listing: SlotTable) -> Tensor:
        """Add a token to each lane. Returns their final hidden states."""


class Network(nn.Module, ABC):
    config: Shape
    layers: nn.ModuleList  # what FSDP gathers one at a time
    embedding: Tensor
    untied_head: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.kernels = Kernels()
        self.compiled = self.activation_checkpointing = False
        self.dropout = 0.0  # only inside `dropping_out`

    @property
    def head(self) -> Tensor:
        """[vocabulary, hidden]"""
        return self.embedding if self.untied_head is None else self.untied_head

    @property
    def head_bias(self) -> Tensor | None:
        return None

    @abstractmethod
    def layer_name(self, number: int) -> str:
        """In a checkpoint."""

    @abstractmethod
    def checkpoint_layout(self) -> Iterator[tuple[Tensor, dict[str, int]]]:
        """Each base weight, with the names and row counts of the checkpoint tensors that are stacked in it."""

    @abstractmethod
    def pack(self, completions: Sequence[Completion], device: torch.device) -> PackedBatch: ...

    @abstractmethod
    def scored_states(self, batch: Any) -> Tensor:
        """The final hidden states of the `rows` of a batch from `pack`."""

    @abstractmethod
    def new_cache(self, rows: int) -> Cache: ...

    @abstractmethod
    def useful_flops(self, batch: Any) -> int:
        """What MFU counts of a batch's forward and backward pass: no masked scores, zeros or recomputation."""

    @abstractmethod
    def activations(self, lora_dropout: float) -> int:
        """Numbers for one packed token: what backward keeps, and two layers' worth that come and go meanwhile."""


def empty_network(config: Shape, dtype: torch.dtype = torch.float32) -> Any:
    """A frozen `Network` whose weights have shapes but no memory yet."""
    with torch.device("meta"):
        return resolve_name(config.network)(config).to(dtype).requires_grad_(False)


@contextmanager
def dropping_out(model: Network, probability: float, seed: int, place: tuple[int, ...]) -> Iterator[None]:
    """For one forward pass and its backward. Each `place` in a run has other masks, and the caller's draws stay."""
    device = model.head.device
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=bool(probability)):
        if probability:
            torch.manual_seed(int(np.random.SeedSequence([seed, *place]).generate_state(1, np.uint64)[0]))
        model.dropout = probability
        try:
            yield
        finally:
            model.dropout = 0.0


class PackedPass(nn.Module):
    """A network with its fused head. As one module, so that FSDP gathers the head while it is in use."""

    def __init__(self, model: Network, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.model, self.label_smoothing = model, label_smoothing

    def forward(self, batch: PackedBatch) -> Tensor:
        """[completions, longest answer] float32: each answer token's log-probability, then zeros."""
        model = self.model
        logprobs = linear_logprobs(
            model.scored_states(batch),
            model.head,
            batch.targets,
            bias=model.head_bias,
            temperature=1 / model.config.logit_scale,
            softcap=model.config.final_logit_softcapping,
            label_smoothing=self.label_smoothing,
            backend=model.kernels.head,
        )
        # A copy, because FSDP hooks the output, and warns about a view.
        return F.pad(logprobs, (0, 1)).gather(0, batch.terms.flatten()).view_as(batch.terms).clone()
