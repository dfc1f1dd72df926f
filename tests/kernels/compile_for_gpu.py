"""Compile, for a GPU that need not be there, each launch that the kernels make. Prints a JSON report.

Triton gets a driver that names the target, and stops short of launching. The arguments are the package's own, so the
binaries are specialised as they would be on the GPU. Run without TRITON_INTERPRET.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from cpl_kernels import (
    _backends,
    _tuning,
    gather_logprobs,
    layers,
    linear_logprobs,
    pack_sequences,
    preference_loss,
    tree_attention,
)

BF16 = torch.bfloat16
# Hidden and inner size, heads, key heads, head size, QK-norm, attention's options, type, whether the norms are trained;
# then any styles of the norm and RoPE, and the activation.
GELU, CAPPED = "gelu_pytorch_tanh", {"window": 4096, "softcap": 50.0}
LAYERS = {
    "Qwen3-8B": (4096, 12_288, 32, 8, 128, True, {}, BF16, False),
    "Qwen3-4B, all weights": (2560, 9728, 32, 8, 128, True, {}, BF16, True),
    "Llama-3-8B": (4096, 14_336, 32, 8, 128, False, {}, BF16, False),
    "SmolLM2-135M": (576, 1536, 9, 3, 64, False, {}, BF16, False),
    "SmolLM2-135M in float32": (576, 1536, 9, 3, 64, False, {}, torch.float32, False),
    "Gemma-2-9B": (
        3584,
        14_336,
        16,
        8,
        256,
        False,
        CAPPED,
        BF16,
        False,
        "offset",
        "plain",
        GELU,
    ),
    "Gemma-2-9B with Gemma 3's QK-norm": (
        3584,
        14_336,
        16,
        8,
        256,
        True,
        CAPPED,
        BF16,
        False,
        "offset",
        "offset",
        GELU,
    ),
    "Aya-Expanse-8B": (4096, 14_336, 32, 8, 128, False, {}, BF16, False, "centred", "interleaved"),
    "Hunyuan-MT-7B, all weights": (4096, 14_336, 32, 8, 128, True, {}, BF16, True, "plain", "norm_last"),
    "Phi-3-mini": (3072, 8192, 32, 32, 96, False, {"window": 2047}, torch.float16, False),
}


def use_the_heads():
    targets = torch.zeros(3, dtype=torch.long)
    # Qwen3's vocabulary has aligned rows, and GPT-2's has not. Triton turns an argument of 1 into a constant.
    heads = itertools.product([torch.float32, BF16, torch.float16], [151_936, 50_257], [0.0, 0.1], [None])
    for dtype, vocab, smoothing, softcap in [*heads, (torch.float32, 1, 0.0, None), (BF16, 256_000, 0.0, 30.0)]:
        hidden, weight = (torch.zeros(rows, 1, dtype=dtype, requires_grad=True) for rows in (3, vocab))
        options = {"label_smoothing": smoothing, "backend": "triton"}
        linear_logprobs(hidden, weight, targets, softcap=softcap, **options).sum().backward()
        linear_logprobs(hidden.detach(), weight.detach(), targets, softcap=softcap, **options)
        gather_logprobs(hidden @ weight.T, targets, **options).sum().backward()
    for count in range(5):
        for names in itertools.combinations(["beta", "weights", "margin", "reference"], count):
            logprobs, vectors = torch.zeros(3, requires_grad=True), {name: torch.zeros(3) for name in names}
            preference_loss(logprobs, targets, targets, backend="triton", **vectors).sum().backward()


def use_a_layer(
    rows,
    hidden,
    inner,
    heads,
    kv_heads,
    size,
    qk_norm,
    options,
    dtype,
    trains,
    norm="plain",
    rope="plain",
    activation="silu",
):
    def tensor(*shape, trained=True):
        return torch.zeros(shape, dtype=dtype, requires_grad=trained)

    gains = [tensor(size, trained=trains) if qk_norm else None for _ in range(2)]
    rotation = layers.rotation(torch.zeros(rows, size // 2), dtype, rope)
    q, k, v = layers.rotate(tensor(rows, heads + 2 * kv_heads, size), *rotation, kv_heads, *gains, 1e-6, "triton", rope)
    outputs = [tree_attention(q, k, v, pack_sequences([range(rows)]), backend="triton", **options)]
    for update in (None, tensor(rows, hidden)):
        outputs += layers.add_norm(tensor(rows, hidden), update, tensor(hidden, trained=trains), 1e-6, "triton", norm)
    outputs.append(layers.swiglu(tensor(rows, 2 * inner), "triton", activation))
    sum(output.sum() for output in outputs).backward()
    for most_lanes in (1, 64):
        listing = layers.Listing(*(torch.zeros(rows, dtype=torch.long) for _ in range(6)), most_lanes)
        layers.decode_attention(q.detach(), tensor(rows, 2, kv_heads, size), listing, "triton", **options)
    layers.block_weights(tensor(rows, rows)[:, : hidden // 9], rows, 0.7, "triton", options.get("softcap"))


def describe(kernel):
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    resources = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    constants = {kernel.src.fn.arg_names[index]: value for (index,), value in kernel.src.constants.items()}
    return {
        "name": kernel.name,
        "constants": {name: value for name, value in constants.items() if name.isupper()},
        "warps": kernel.metadata.num_warps,
        "type": next(iter(kernel.src.signature.values())),
        "registers": resources["REG"],
        "spilled_bytes": resources["STACK"] + resources["LOCAL"],
        "shared_bytes": kernel.metadata.shared,
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32|cp\.async.*, (?:0x10|16)\b", kernel.asm["ptx"])),
        "tensor_cores": "mma." in kernel.asm["ptx"] or "wgmma" in kernel.asm["ptx"],
        "atomics": len(re.findall(r"\b(?:atom|red)\.global", kernel.asm["ptx"])),
    }


def main(architecture):
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    kernels, launch = {}, triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernel = launch(function, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    _backends._require_runnable = lambda device: None
    _backends._can_self_check = lambda device: False
    _tuning._can_time = lambda tensor: True
    _tuning._identity = lambda kernel, device: ""
    _tuning._fastest = lambda name, choices, run: [run(tiles) or tiles for tiles in choices].pop()
    use_the_heads()
    for shape in LAYERS.values():
        use_a_layer(35, *shape)
    compiled = list(kernels.values())
    for rows, shape in itertools.product([1, 64, 1001], LAYERS.values()):
        use_a_layer(rows, *shape)
    report = {"triton": triton.__version__, "compiled_again": len(kernels) - len(compiled)}
    print(json.dumps(report | {"kernels": list(map(describe, compiled))}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
