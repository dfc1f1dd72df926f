"""Which kernels run in Triton. Each is tried before any weight is read, and all ranks come to the same choice."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from cpl_kernels import layers, linear_logprobs, pack_sequences, preference_loss, tree_attention
from cplcore.model.config import DecoderConfig, NetworkConfig
from cplcore.model.network import COMPILED_AWAY, Kernels
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.ranks import Ranks


class Use(NamedTuple):
    """What the kernels are wanted for, as far as it changes how they are built."""

    config: NetworkConfig
    dtype: torch.dtype
    compiled: bool = False
    trains_base: bool = False
    label_smoothing: float = 0.0


class KernelChoice(NamedTuple):
    kernels: Kernels
    fallbacks: dict[str, str]  # why a kernel that should run in Triton does not

    def record(self, earlier: dict[str, Any] | None = None) -> dict[str, Any]:
        """For run.json. The fallbacks in the record of a resumed run's `earlier` parts stay."""
        return {"kernels": self.kernels._asdict(), "fallbacks": (earlier or {}).get("fallbacks", {}) | self.fallbacks}


def start_interpreter(backend: str, device: torch.device) -> None:
    """To be called early: Triton reads the variable when it is imported, which parts of PyTorch do unasked."""
    if backend == "triton" and device.type == "cpu" and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
        log.info("running the Triton kernels in the interpreter, which is slow")


def _zeros(use: Use, device: torch.device, *shape: int, trained: bool = False) -> Tensor:
    return torch.zeros(shape, dtype=use.dtype, device=device, requires_grad=trained)


def _first_uses(use: Use, device: torch.device) -> dict[str, Callable[[], object]]:
    """For each kernel of any model, a call on one row. That builds it for this one, and sets off its self-check."""
    zeros, cap = partial(_zeros, use, device), use.config.final_logit_softcapping
    first, one = zeros(1).long(), zeros(1, 1).float()
    return {
        "lora": lambda: layers.lora_linear(
            zeros(1, 1), zeros(1, 1), None, layers.LowRank(one, one, one[None]), "triton"
        ),
        "head": lambda: linear_logprobs(
            zeros(1, 8),
            zeros(use.config.vocab_size, 8),
            first,
            softcap=cap,
            label_smoothing=use.label_smoothing,
            backend="triton",
        ),
        "pairs": lambda: [
            preference_loss(one[0], first, first, beta, reference=reference, backend="triton")
            for beta, reference in ((one[0], None), (one[0], one[0]), (1.0, None))
        ],
        "sampler": lambda: layers.block_weights(zeros(1, 1), one, 1, 1.0, "triton", cap),
    }


def _first_uses_in_layers(use: Use, device: torch.device) -> dict[str, Callable[[], object]]:
    """The same for those of a decoder's layers."""
    config, zeros = cast(DecoderConfig, use.config), partial(_zeros, use, device)
    heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    x, gain, first = zeros(1, config.hidden_size), zeros(config.hidden_size, trained=use.trains_base), zeros(1).long()
    qkv, angles, eps = zeros(1, heads + 2 * kv_heads, size), zeros(1, 1, size), config.rms_norm_eps
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    qk_gain = zeros(size, trained=use.trains_base) if config.qk_norm else None
    lone_token = layers.Listing(first, first, first, first, first + 1, first, most_lanes=1)
    cache, inner = zeros(1, 2, kv_heads, size), config.intermediate_size
    kinds = {own["window"]: own for own in map(config.attention_of, range(config.num_hidden_layers))}.values()

    def adapted(outputs: int, inputs: int) -> layers.Adapted:
        a, b, placement = (zeros(*shape).float() for shape in ((8, inputs), (outputs, 8), (outputs, 1, 1)))
        return layers.Adapted(zeros(outputs, inputs), None, layers.LowRank(a, b, placement))

    return {
        "attention": lambda: [
            tree_attention(q, k, v, pack_sequences([[0]], device), **own, backend="triton") for own in kinds
        ],
        "norm": lambda: [layers.add_norm(x, update, gain, eps, "triton", config.norm_style) for update in (None, x)],
        "rope": lambda: layers.rotate(
            qkv, angles, angles, kv_heads, qk_gain, qk_gain, eps, "triton", config.rope_style
        ),
        "swiglu": lambda: [
            layers.swiglu(zeros(1, 2 * inner), "triton", config.activation),
            layers.lora_mlp(zeros(1, 8), adapted(2 * inner, 8), adapted(8, inner), "triton", config.activation),
        ],
        "decode": lambda: [layers.decode_attention(q, cache, lone_token, "triton", **own) for own in kinds],
    }


def _missing_build_tools() -> str | None:
    """Triton compiles a small C module for each kernel's launch, on the machine that runs it."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and this node has no {compilers[0]}: install one, or set CC to its path"
    if not any(Path(sysconfig.get_path("include", scheme), "Python.h").exists() for scheme in _header_schemes()):
        return "Triton needs Python.h, which this node lacks: install Python's headers (python3-dev or python3-devel)"
    return None


def _header_schemes() -> set[str]:
    return {sysconfig.get_default_scheme(), "posix_prefix"}  # Debian's default one points beside its headers


def _shortened(message: str) -> str:
    """A compiler's can run to pages, and ends with the cause. CUDA's begins with it."""
    return message if len(message) <= 400 else f"{message[:200]} ... {message[-200:]}"


def _still_works(device: torch.device) -> bool:
    """After a stray memory access, CUDA fails every later call in the process, PyTorch's too."""
    try:
        return torch.ones((), device=device).item() == 1
    except RuntimeError:
        return False


def describe_failure(name: str, error: Exception, device: torch.device) -> str:
    """In one line. An error after which nothing can stand in is raised."""
    message = _shortened(" ".join(f"{type(error).__name__}: {error}".split()))
    if isinstance(error, torch.OutOfMemoryError):
        raise UserError(f"the GPU is too full even to check the {name}; is another job on it? {message}") from None
    if not _still_works(device):
        raise UserError(f"the {name} crashed the GPU; pass --backend torch. {message}") from None
    return message


def _failures(use: Use, device: torch.device, names: list[str]) -> dict[str, str]:
    failures, first_uses = {}, _first_uses(use, device)
    if set(names) - first_uses.keys():
        first_uses |= _first_uses_in_layers(use, device)
    for name in names:
        try:
            first_uses[name]()
        except Exception as error:  # a compiler can fail in any way
            message = describe_failure(f"{name} kernel", error, device)
            failures[name] = (_builds_binaries(device) and _missing_build_tools()) or message
    return failures


def _builds_binaries(device: torch.device) -> bool:
    return device.type == "cuda"


def planned_kernels(backend: str, device: torch.device, compiled: bool) -> Kernels:
    """The choice if nothing fails."""
    wanted = backend == "triton" or (backend == "auto" and _builds_binaries(device))
    kernels = Kernels.all_on("triton" if wanted else "torch")
    return kernels._replace(**COMPILED_AWAY) if compiled else kernels


def choose_kernels(backend: str, use: Use, ranks: Ranks) -> KernelChoice:
    """Every rank must ask. A kernel that fails on any is an error under "triton", and is replaced under "auto"."""
    planned = planned_kernels(backend, ranks.device, use.compiled)
    unused: dict[str, Any] = dict.fromkeys(use.config.unused_kernels, "torch")
    planned = planned._replace(**unused)
    names = [name for name, own in planned._asdict().items() if own == "triton"]
    fallbacks: dict[str, str] = {}
    if names:
        log.info("checking the Triton kernels; a GPU's first run also compiles and times them")
        for failures in reversed(ranks.gather(_failures(use, ranks.device, names))):
            fallbacks |= failures
    for cause in dict.fromkeys(fallbacks.values()):
        failed = ", ".join(name for name in fallbacks if fallbacks[name] == cause)
        if backend == "triton":
            raise UserError(f"--backend triton cannot run {failed}; --backend auto would use PyTorch there. {cause}")
        log.warning("using PyTorch's slower form of %s. %s", failed, cause)
    return KernelChoice(
        Kernels._make("torch" if name in fallbacks else own for name, own in planned._asdict().items()), fallbacks
    )
