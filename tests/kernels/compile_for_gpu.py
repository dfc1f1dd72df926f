"""Compile, for a GPU that need not be there, each launch that the kernels make. Prints a JSON report.

Triton gets a driver that names the target, and stops short of launching. The package itself makes the calls, so the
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
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import KernelInterface

from benchmarks import counts
from benchmarks.support import models, workload
from benchmarks.support.counting import counting
from benchmarks.support.steps import make_trainer
from cpl_kernels import (
    decode,
    gather_logprobs,
    layers,
    linear_logprobs,
    nf4,
    pack_sequences,
    preference_loss,
    tree_attention,
)
from cpl_kernels._common import self_check, tuning
from cplcore.model.backends import Workload, choose_kernels
from cplcore.runtime.ranks import Ranks
from cplcore.training.schedule import endless_steps, steps_per_epoch
from tests.kernels.helpers import ROOT, misaligned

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
        logits = hidden @ weight.T
        for view in (logits, misaligned(logits), torch.nn.functional.pad(logits, (0, 1))[:, :-1]):
            gather_logprobs(view, misaligned(targets), **options).sum().backward(retain_graph=True)
    for count in range(5):
        for names in itertools.combinations(["beta", "weights", "margin", "reference"], count):
            logprobs, vectors = torch.zeros(3, requires_grad=True), {name: torch.zeros(3) for name in names}
            for move in (torch.clone, misaligned):
                moved = {name: move(vector) for name, vector in vectors.items()}
                preference_loss(
                    move(logprobs), move(targets), move(targets), backend="triton", **moved
                ).sum().backward()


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
        zeros = torch.zeros(shape, dtype=dtype)
        return (misaligned(zeros) if rows % 2 else zeros).requires_grad_(trained)

    def projection(outputs, inputs, rank):
        a, b = (torch.zeros(shape, requires_grad=True) for shape in ((rank, inputs), (outputs, rank)))
        return layers.LoraProjection(
            tensor(outputs, inputs, trained=False), None, layers.LoraWeights(a, b, torch.ones(outputs, 1, 1))
        )

    gains = [tensor(size, trained=trains) if qk_norm else None for _ in range(2)]
    cos_sin = layers.rope_cos_sin(torch.zeros(rows, size // 2), dtype, rope)
    q, k, v = layers.apply_rope(
        tensor(rows, heads + 2 * kv_heads, size), *cos_sin, kv_heads, *gains, 1e-6, "triton", rope
    )
    outputs = [tree_attention(q, k, v, pack_sequences([range(rows)]), backend="triton", **options)]
    for update in (None, tensor(rows, hidden)):
        outputs += layers.add_norm(tensor(rows, hidden), update, tensor(hidden, trained=trains), 1e-6, "triton", norm)
    outputs.append(layers.swiglu(tensor(rows, 2 * inner), "triton", activation))
    rank = 16 if rows % 2 else 8
    outputs.append(
        layers.lora_mlp(
            tensor(rows, 8), projection(2 * inner, 8, rank), projection(8, inner, rank), "triton", activation
        )
    )
    sum(output.sum() for output in outputs).backward()
    nf4.dequantize(torch.zeros(rows, 32, dtype=torch.uint8), torch.zeros(rows), dtype, "triton")
    for max_sequences in (1, 64):
        table = decode.SlotTable(*torch.zeros(6, rows, dtype=torch.long), max_sequences)
        decode.decode_attention(q.detach(), tensor(rows, 2, kv_heads, size), table, "triton", **options)
    logits, column = tensor(rows, rows, trained=False)[:, : hidden // 9], torch.zeros(rows, 1)
    decode.block_weights(logits, column, rows, 0.7, "triton", options.get("softcap"))
    decode.byte_weights(logits, column.long(), 8 * (rows % 2), 0.7, "triton", options.get("softcap"))


def train_an_epoch(before_the_steps):
    """Qwen3-8B's first layers, on meta tensors. Real pairs where they are at hand, and else as long ones."""
    config, data = (
        models.shape_config(models.SHAPES["Qwen3-8B"] | {"num_hidden_layers": 2}),
        ROOT.parent / "shared/data",
    )
    if data.exists():
        groups = workload.from_file(data / "cpl-wmt22/pairs.jsonl", str(data / "models/qwen3-8b"))
    else:
        groups = workload.built_in(500, config.vocab_size)
    choose_kernels("triton", Workload(config, BF16), Ranks("cpu"))
    before_the_steps()
    trainer, launcher = make_trainer(counts.meta_model(config), Ranks("meta"), 1500), KernelInterface.__getitem__
    for step in itertools.islice(endless_steps(groups, 16, 0), steps := steps_per_epoch(groups, 16)):
        with counting([]), patch.object(KernelInterface, "__getitem__", launcher):
            trainer.launch(trainer.prepare(step), lr=0.0)
    return steps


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


def main(architecture, with_epoch):
    target = GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_active_torch_device=lambda: torch.device("cpu"))
    driver.get_current_device = driver.get_current_stream = lambda *_: 0
    triton.runtime.driver.set_active(driver)
    kernels, checked, checking = {}, set(), []
    launch, check = triton.JITFunction.run, self_check.require_agreement

    def compile_only(function, *arguments, warmup, **options):
        kernel = launch(function, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel
        checked.update([kernel.hash] if checking else [])

    def check_and_record(*arguments):
        checking.append(True)
        check(*arguments)
        checking.pop()

    triton.JITFunction.run, self_check.require_agreement = compile_only, check_and_record
    self_check.Comparison.worst_error = lambda *_: 0  # nothing has run
    tuning._can_time = lambda tensor: True
    tuning._identity = lambda kernel, device: ""
    tuning._fastest = lambda name, choices, run: [run(tiles) or tiles for tiles in choices].pop()
    report = {"triton": triton.__version__}
    if with_epoch:
        with patch.object(self_check, "_is_timed", lambda device: True):
            steps = train_an_epoch(lambda: report.update(binaries_before_the_epoch=len(kernels)))
        report |= {"binaries_after_the_epoch": len(kernels), "steps": steps}
    use_the_heads()
    for rows, shape in itertools.product([35, 1, 64, 301], LAYERS.values()):
        use_a_layer(rows, *shape)
    report["unchecked"] = [kernel.name for key, kernel in kernels.items() if key not in checked]
    print(json.dumps(report | {"kernels": list(map(describe, kernels.values()))}))


if __name__ == "__main__":
    main(int(sys.argv[1]), "--epoch" in sys.argv)
