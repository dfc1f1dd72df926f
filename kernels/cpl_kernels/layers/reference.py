"""A decoder layer's parts in plain PyTorch, with gradients by autograd, and the self-checks of the fused ones."""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .._common.matmul import Weight, linear
from .._common.self_check import FLOAT32_TOLERANCE, Comparison, Run, compare_vectors, random_tensors
from .lora import Dropout, LoraProjection, LoraWeights, block_matrix, draw_masks, low_with_dropout, traceable_masks

# The ways in which model families differ. Triton compiles a separate kernel for each.
# "plain" is an RMS norm. "offset" multiplies by 1 + weight (Gemma). "centred" first subtracts the mean (Cohere).
NormStyle = Literal["plain", "offset", "centred"]
# "plain" normalises a head and then rotates its halves. "offset" does so with an offset norm (Gemma). "norm_last"
# rotates first (Hunyuan). "interleaved" has no norm, and rotates neighbours (Cohere).
RopeStyle = Literal["plain", "offset", "norm_last", "interleaved"]
Activation = Literal["silu", "gelu_pytorch_tanh"]

_TF32_TOLERANCE = 5e-3  # for PyTorch's float32 products, which a program may allow to round to 10 bits
_CHECK_EPS = 1e-6


def _norm(x: Tensor, weight: Tensor, eps: float, style: NormStyle | RopeStyle) -> Tensor:
    if style == "centred" and x.is_cpu and weight.itemsize == 2:  # a CPU would sum the weight's gradient in 16 bits
        return _norm(x.float(), weight.float(), eps, style).to(x.dtype)
    if style == "centred":
        return F.layer_norm(x, weight.shape, weight, None, eps)
    if style == "offset" and weight.itemsize == 2:  # 1 + weight would round a small weight away
        normed = F.rms_norm(x, weight.shape, None, eps)
        return torch.addcmul(normed, normed, weight)
    return F.rms_norm(x, weight.shape, 1 + weight if style == "offset" else weight, eps)


def add_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, style: NormStyle) -> tuple[Tensor, Tensor]:
    total = x if update is None else x + update
    return total, _norm(total, weight, eps, style)


def expand_cos_sin(cos: Tensor, sin: Tensor, style: RopeStyle) -> tuple[Tensor, Tensor]:
    """Expand [N, D / 2] to [N, 1, D], with each angle at both of the numbers that it rotates."""
    axis = 2 if style == "interleaved" else 1
    return torch.stack([cos, cos], axis).flatten(1)[:, None], torch.stack([-sin, sin], axis).flatten(1)[:, None]


def apply_rope(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    kv_heads: int,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    style: RopeStyle,
) -> tuple[Tensor, Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        if style == "interleaved":
            return torch.addcmul(x * cos, x.unflatten(2, (-1, 2)).roll(1, 3).flatten(2), sin)
        return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)

    def norm_and_rotate(x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return rotate(x)
        if style == "norm_last":
            return _norm(rotate(x), weight, eps, style)
        return rotate(_norm(x, weight, eps, style))

    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    return norm_and_rotate(q, q_weight), norm_and_rotate(k, k_weight), v


def swiglu(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


def lora_linear(x: Tensor, weight: Weight, bias: Tensor | None, lora: LoraWeights) -> Tensor:
    a, b, part_scales, _, dropout = lora
    y = linear(x, weight, bias)
    if dropout:
        draw = traceable_masks if torch.compiler.is_compiling() else draw_masks
        low = low_with_dropout(x, a.to(x.dtype), draw(x.detach(), part_scales.shape[1], *dropout), dropout.probability)
    else:
        low = x @ a.to(x.dtype).T
    return y.addmm_(low, block_matrix(b, part_scales).to(x.dtype).T)


def lora_mlp(x: Tensor, gate_up: LoraProjection, down: LoraProjection, activation: Activation) -> Tensor:
    return lora_linear(swiglu(lora_linear(x, *gate_up), activation), *down)


def _compare_with_grads(
    name: str, function: Run, inputs: list[Tensor], trained: list[bool], min_tolerance: float = FLOAT32_TOLERANCE
) -> Comparison:
    """Compare the results of `function`, and its gradients by the inputs that are `trained`."""

    def run(kernels: ModuleType, *tensors: Tensor) -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_(wanted) for tensor, wanted in zip(tensors, trained, strict=True)]
        outputs = function(kernels, *leaves)
        grad_outputs = random_tensors([output.shape for output in outputs], inputs[0].device, inputs[0].dtype, seed=1)
        grads = torch.autograd.grad(outputs, [leaf for leaf in leaves if leaf.requires_grad], grad_outputs)
        return [*(output.detach() for output in outputs), *grads]

    return compare_vectors(name, run, inputs, min_tolerance)


def _check_rows(large: bool) -> int:
    """Return a number of rows that never fills a whole number of tiles."""
    return 2001 if large else 21


def check_norm(
    device: torch.device, large: bool, dtype: torch.dtype, size: int, has_update: bool, trains: bool, style: NormStyle
) -> Iterator[Comparison]:
    def run(kernels: ModuleType, x: Tensor, update: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return kernels.add_norm(x, update if has_update else None, weight, _CHECK_EPS, style)

    x, update, weight = random_tensors([(_check_rows(large), size)] * 2 + [(size,)], device, dtype)
    inputs = [x + 1, update, weight]  # with a mean, so that centring shows
    yield _compare_with_grads("norm", run, inputs, [True, has_update, trains])


def check_rope(
    device: torch.device,
    large: bool,
    dtype: torch.dtype,
    qkv_heads: int,
    head_dim: int,
    kv_heads: int,
    style: RopeStyle,
    has_norms: bool,
    trains_norms: bool,
) -> Iterator[Comparison]:
    def run(kernels: ModuleType, qkv: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        return kernels.apply_rope(qkv, cos, sin, kv_heads, *(weights if has_norms else (None, None)), _CHECK_EPS, style)

    rows = _check_rows(large)
    shapes = [(rows, qkv_heads, head_dim), *[(rows, head_dim // 2)] * 2, (head_dim,), (head_dim,)]
    qkv, cos, sin, *weights = random_tensors(shapes, device, dtype)
    inputs = [qkv, *expand_cos_sin(cos, sin, style), *weights]
    yield _compare_with_grads("rotation", run, inputs, [True, False, False, trains_norms, trains_norms])


def check_swiglu(
    device: torch.device, large: bool, dtype: torch.dtype, gate_up_size: int, activation: Activation
) -> Iterator[Comparison]:
    inputs = random_tensors([(_check_rows(large), gate_up_size)], device, dtype)
    yield _compare_with_grads("SwiGLU", lambda kernels, x: [kernels.swiglu(x, activation)], inputs, [True])


def check_lora(device: torch.device, large: bool, dtype: torch.dtype) -> Iterator[Comparison]:
    """Both backends multiply in PyTorch, so one small size stands for all."""
    part_scales = torch.eye(2, device=device).repeat_interleave(48, 0)[:, :, None] / 8

    def run(kernels: ModuleType, x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Sequence[Tensor]:
        plain = LoraWeights(a, b, part_scales)
        with_dropout = plain._replace(dropout=Dropout(0.25, torch.tensor(0, device="cpu")))
        return [kernels.lora_linear(x, weight, None, lora) for lora in (plain, with_dropout)]

    x, weight, a, b = random_tensors([(37, 64), (96, 64), (32, 64), (96, 16)], device, dtype)
    inputs = [x, weight, a.float(), b.float()]
    yield _compare_with_grads("LoRA product", run, inputs, [True, False, True, True], _TF32_TOLERANCE)


def check_mlp(
    device: torch.device, large: bool, dtype: torch.dtype, gate_up_size: int, activation: Activation
) -> Iterator[Comparison]:
    """The inputs are scaled so that each low-rank term is as large as its base product."""
    hidden, inner, rank = 64, gate_up_size // 2, 16 if large else 24  # a rank of 24 ends within a tile
    up_scales = torch.eye(2, device=device).repeat_interleave(inner, 0)[:, :, None] / 4
    down_scales = torch.full((hidden, 1, 1), 1 / 4, device=device)

    def run(kernels: ModuleType, x: Tensor, up_weight: Tensor, down_weight: Tensor, *ab: Tensor) -> Sequence[Tensor]:
        gate_up = LoraProjection(up_weight, None, LoraWeights(ab[0], ab[1], up_scales))
        down = LoraProjection(down_weight, None, LoraWeights(ab[2], ab[3], down_scales))
        return [kernels.lora_mlp(x, gate_up, down, activation)]

    shapes = [(2001 if large else 70, hidden), (gate_up_size, hidden), (hidden, inner)]
    shapes += [(2 * rank, hidden), (gate_up_size, rank), (rank, inner), (hidden, rank)]
    x, up_weight, down_weight, up_a, up_b, down_a, down_b = random_tensors(shapes, device, dtype)
    inputs = [x / 8, up_weight, down_weight / 64, up_a.float(), up_b.float(), (down_a / 64).float(), down_b.float()]
    yield _compare_with_grads("MLP", run, inputs, [True, False, False, *[True] * 4], _TF32_TOLERANCE)
