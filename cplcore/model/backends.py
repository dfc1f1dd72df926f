"""Try the Triton kernels at a model's sizes before any weight is read, so that all ranks come to the same choice.

What "auto" and "triton" mean is decided in `cpl_kernels._common.backends`.
"""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpl_kernels import layers, linear_logprobs, nf4, pack_sequences, preference_loss, tree_attention
from cpl_kernels._common.backends import Kernels, raise_unless_auto, resolve_backend
from cpl_kernels.decode import SlotTable, block_weights, decode_attention
from cpl_kernels.layers.lora import LoraProjection, LoraWeights
from cplcore.model.config import DecoderConfig, NetworkConfig
from cplcore.model.network import COMPILED_AWAY
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.ranks import Ranks


class Workload(NamedTuple):
    """The facts about a model and a job that change how the kernels are built."""

    config: NetworkConfig
    dtype: torch.dtype
    compiled: bool = False
    trains_base: bool = False
    label_smoothing: float = 0.0
    quantized: bool = False


class KernelChoice(NamedTuple):
    kernels: Kernels
    fallbacks: dict[str, str]  # why a kernel that should run in Triton does not

    def record(self, earlier: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the entries for run.json. A resumed run keeps the fallbacks of its `earlier` record."""
        return {"kernels": self.kernels._asdict(), "fallbacks": (earlier or {}).get("fallbacks", {}) | self.fallbacks}


def start_interpreter(backend: str, device: torch.device) -> None:
    """Call this early: Triton reads TRITON_INTERPRET when it is imported, and parts of PyTorch import it."""
    if backend == "triton" and device.type == "cpu" and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
        log.info("running the Triton kernels in the interpreter, which is slow")


def _trial_calls(workload: Workload, device: torch.device) -> dict[str, Callable[[], object]]:
    """Return a call on one row for each kernel that the model uses. It builds the kernel and runs its self-check."""

    def zeros(*shape: int, trained: bool = False) -> Tensor:
        return torch.zeros(shape, dtype=workload.dtype, device=device, requires_grad=trained)

    config, softcap = workload.config, workload.config.final_logit_softcapping
    index, matrix = zeros(1).long(), zeros(1, 1).float()
    vector, lora = matrix[0], LoraWeights(matrix, matrix, matrix[None])
    calls: dict[str, Callable[[], object]] = {
        "lora": lambda: [  # stands for all of a projection
            layers.lora_linear(zeros(1, 1), zeros(1, 1), None, lora, "triton"),
            workload.quantized and nf4.dequantize(*nf4.quantize(zeros(1, nf4.BLOCK_SIZE)), workload.dtype, "triton"),
        ],
        "head": lambda: linear_logprobs(
            zeros(1, 8),
            zeros(config.vocab_size, 8),
            index,
            softcap=softcap,
            label_smoothing=workload.label_smoothing,
            backend="triton",
        ),
        "pairs": lambda: [
            preference_loss(vector, index, index, beta, reference=reference, backend="triton")
            for beta, reference in ((vector, None), (vector, vector), (1.0, None))
        ],
        "sampler": lambda: block_weights(zeros(1, 1), matrix, 1, 1.0, "triton", softcap),
    }
    if not isinstance(config, DecoderConfig):
        return calls

    heads, kv_heads, head_dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    x, eps = zeros(1, config.hidden_size), config.rms_norm_eps
    norm_weight = zeros(config.hidden_size, trained=workload.trains_base)
    qk_weight = zeros(head_dim, trained=workload.trains_base) if config.qk_norm else None
    qkv, angles = zeros(1, heads + 2 * kv_heads, head_dim), zeros(1, 1, head_dim)
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    table = SlotTable(index, index, index, index, index + 1, index, max_sequences=1)
    cache, inner = zeros(1, 2, kv_heads, head_dim), config.intermediate_size
    by_window = {options["window"]: options for options in map(config.attention_of, range(config.num_hidden_layers))}

    def projection(outputs: int, inputs: int) -> LoraProjection:
        a, b, part_scales = (zeros(*shape).float() for shape in ((8, inputs), (outputs, 8), (outputs, 1, 1)))
        return LoraProjection(zeros(outputs, inputs), None, LoraWeights(a, b, part_scales))

    return calls | {
        "attention": lambda: [
            tree_attention(q, k, v, pack_sequences([[0]], device), **options, backend="triton")
            for options in by_window.values()
        ],
        "norm": lambda: [
            layers.add_norm(x, update, norm_weight, eps, "triton", config.norm_style) for update in (None, x)
        ],
        "rope": lambda: layers.apply_rope(
            qkv, angles, angles, kv_heads, qk_weight, qk_weight, eps, "triton", config.rope_style
        ),
        "swiglu": lambda: [
            layers.swiglu(zeros(1, 2 * inner), "triton", config.activation),
            layers.lora_mlp(zeros(1, 8), projection(2 * inner, 8), projection(8, inner), "triton", config.activation),
        ],
        "decode": lambda: [decode_attention(q, cache, table, "triton", **options) for options in by_window.values()],
    }


def _missing_build_tools() -> str | None:
    """Name what this machine lacks to compile the small C module with which Triton launches each kernel."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and this node has no {compilers[0]}: install one, or set CC to its path"
    schemes = sysconfig.get_default_scheme(), "posix_prefix"  # Debian's default one points beside its headers
    if not any(Path(sysconfig.get_path("include", scheme), "Python.h").exists() for scheme in schemes):
        return "Triton needs Python.h, which this node lacks: install Python's headers (python3-dev or python3-devel)"
    return None


def describe_failure(name: str, error: Exception, device: torch.device) -> str:
    """Return the error as one line. Raise instead if PyTorch could not take over: the GPU is full, or has crashed."""
    message = " ".join(f"{type(error).__name__}: {error}".split())
    if len(message) > 400:  # a compiler's message can run to pages and ends with the cause, while CUDA's begins with it
        message = f"{message[:200]} ... {message[-200:]}"
    if isinstance(error, torch.OutOfMemoryError):
        raise UserError(f"the GPU is too full even to check the {name}; is another job on it? {message}") from None
    try:  # after a stray memory access, CUDA fails every later call in the process, PyTorch's too
        torch.ones((), device=device).item()
    except RuntimeError:
        raise UserError(f"the {name} crashed the GPU; pass --backend torch. {message}") from None
    return message


def _try_kernels(workload: Workload, device: torch.device, names: list[str]) -> dict[str, str]:
    """Run the named kernels in Triton, and return the cause of each failure."""
    failures, calls = {}, _trial_calls(workload, device)
    for name in names:
        try:
            calls[name]()
        except Exception as error:  # a compiler can fail in any way
            failures[name] = describe_failure(f"{name} kernel", error, device)
            if resolve_backend("auto", device) == "triton":  # elsewhere Triton's interpreter runs, and builds nothing
                failures[name] = _missing_build_tools() or failures[name]
    return failures


def planned_kernels(backend: str, device: torch.device, compiled: bool) -> Kernels:
    """Return the backend of each kernel, provided that none fails."""
    kernels = Kernels.all_on(resolve_backend(backend, device))
    return kernels.with_torch_for(COMPILED_AWAY) if compiled else kernels


def choose_kernels(backend: str, workload: Workload, ranks: Ranks) -> KernelChoice:
    """Try the planned kernels. Every rank must call this, and a kernel that fails on one rank has failed on all."""
    planned = planned_kernels(backend, ranks.device, workload.compiled).with_torch_for(workload.config.unused_kernels)
    names = [name for name, kernel_backend in planned._asdict().items() if kernel_backend == "triton"]
    fallbacks: dict[str, str] = {}
    if names:
        log.info("checking the Triton kernels; a GPU's first run also compiles and times them")
        for failures in reversed(ranks.gather(_try_kernels(workload, ranks.device, names))):
            fallbacks |= failures
    for cause in dict.fromkeys(fallbacks.values()):
        failed = ", ".join(name for name in fallbacks if fallbacks[name] == cause)
        refusal = f"--backend triton cannot run {failed}; --backend auto would use PyTorch there. {cause}"
        raise_unless_auto(backend, UserError(refusal))
        log.warning("using PyTorch's slower form of %s. %s", failed, cause)
    return KernelChoice(planned.with_torch_for(fallbacks), fallbacks)
