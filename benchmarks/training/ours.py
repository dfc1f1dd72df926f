"""Our training step as the loop runs it, whole or with packing or the fused kernels taken out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.training.workload import single_pairs
from cpl_kernels._common.backends import Kernels
from cplcore.model.lora import LoraSpec
from cplcore.model.network import Network, PackedPass
from cplcore.runtime.ranks import Ranks
from cplcore.settings import TrainSettings
from cplcore.training.examples import Group
from cplcore.training.logs import profiler_for, top_operators
from cplcore.training.parallel import Replicated
from cplcore.training.trainer import Trainer, reduced_size

LORA = LoraSpec(rank=16, alpha=32)


def make_trainer(model: Network, ranks: Ranks, micro_batch_tokens: int | None, **options: Any) -> Trainer:
    # One mean over all pairs, which is the loss that the peers compute.
    settings = {"objective": "cpl", "step_loss": "pairs", "micro_batch_tokens": micro_batch_tokens}
    spread = Replicated(PackedPass(model), ranks, reduced_size(ranks.size))
    return Trainer(spread, model.head.dtype, TrainSettings.checked(settings | options), None)


def _eager_head(hidden: Tensor, weight: Tensor, targets: Tensor, **_: Any) -> Tensor:
    return F.linear(hidden, weight).float().log_softmax(1).gather(1, targets[:, None])[:, 0]


def _eager_preference(logprobs: Tensor, chosen: Tensor, rejected: Tensor, beta: Tensor, **_: Any) -> Tensor:
    return -F.logsigmoid(beta * (logprobs[chosen] - logprobs[rejected]))


@contextmanager
def _variant(model: Network, packed: bool, fused: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if not packed:
            stack.enter_context(patch("cpl_kernels.attention.tree._shared_length", lambda *_: 0))
        if not fused:
            stack.enter_context(
                patch.object(model, "kernels", Kernels.all_on("torch")._replace(attention=model.kernels.attention))
            )
            stack.enter_context(patch("cplcore.model.network.linear_logprobs", _eager_head))
            stack.enter_context(patch("cplcore.training.losses.cpo.preference_loss", _eager_preference))
        yield


def with_library(run: Callable[[], float], onednn: bool) -> Callable[[], float]:
    """`run` with a CPU's products from oneDNN or from PyTorch's default library, whichever this processor prefers."""
    return patch("cpl_kernels._common.matmul.prefers_onednn", lambda: onednn)(run)


def our_step(
    trainer: Trainer, groups: list[Group], packed: bool = True, fused: bool = True, compiled: bool = False
) -> Callable[[], float]:
    """A function that takes one step, at a learning rate of 0, and returns its loss."""
    groups = groups if packed else single_pairs(groups)
    with _variant(trainer.packed_pass.network, packed, fused):
        upcoming = trainer.prepare(groups)

    def run() -> float:
        nonlocal upcoming
        trainer.packed_pass.network.compiled = compiled
        with _variant(trainer.packed_pass.network, packed, fused):
            queued = trainer.launch(upcoming, lr=0.0)
            upcoming = trainer.prepare(groups)
            return trainer.finish(queued)["loss"]

    return run


def profile(run: Callable[[], float], device: torch.device, trace: str) -> str:
    """Writes a Chrome trace of one step, and returns the table of its top operators."""
    with profiler_for(device) as profiler:
        run()
    profiler.export_chrome_trace(trace)
    return top_operators(profiler, device)
