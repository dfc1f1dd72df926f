"""A decoder layer's parts in Triton: the residual sum with its norm, RoPE with the norms of q and k, and SwiGLU.

Each is one kernel forward and one backward, and saves no intermediate result. Within a kernel, `dy`, `dx` and `dw`
are tiles of the gradients of the output, the input and the norm's weight.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .._common.matmul import materialize, mm_float32
from .._common.triton_math import INTERPRETED, dot, run_time_range
from .._common.tuning import Tiles, aligned, jit, launch
from .lora import RANK_UNIT, LoraProjection, base_plus_lora, cast_weights, fused_lora_linear, lora_grad_b
from .reference import Activation, NormStyle, RopeStyle

lora_linear = fused_lora_linear  # it needs only PyTorch's products

# The residual sum with its norm

_NORM_TILE_ELEMENTS = 2048  # narrower rows share a program
# A trained weight's gradient is summed in two stages, with no atomics. A program takes this many tiles in the first.
_TILES_A_PARTIAL_SUM = 8


@triton.jit
def _load_float32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _load_gain(pointers: tl.tensor, mask: tl.tensor, STYLE: tl.constexpr) -> tl.tensor:
    """Load a norm's weight, and return what the norm multiplies by."""
    gain = _load_float32(pointers, mask)
    if STYLE == "offset":
        gain += 1.0
    return gain


@triton.jit
def _rstd(x: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return `1 / sqrt(mean(x^2) + eps)` [rows, 1], for float32 rows that are 0 beyond SIZE."""
    return tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]


@triton.jit
def _rms_norm_backward(
    dy: tl.tensor, x: tl.tensor, gain: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the gradients of an RMS norm's input and weight. With x_hat = x * rstd and y = gain * x_hat:

    dx_hat = dy * gain
    dx     = rstd * (dx_hat - x_hat * mean(dx_hat * x_hat))
    dw     = sum over the rows of dy * x_hat
    """
    rstd = _rstd(x, eps, SIZE)
    x_hat, dx_hat = x * rstd, dy * gain
    dx = rstd * (dx_hat - x_hat * (tl.sum(dx_hat * x_hat, 1) / SIZE)[:, None])
    return dx, tl.sum(dy * x_hat, 0)


@triton.jit
def _centre(x: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, STYLE: tl.constexpr) -> tl.tensor:
    if STYLE == "centred":
        x = tl.where(mask, x - (tl.sum(x, 1) / SIZE)[:, None], 0.0)
    return x


@jit("x", "update", "weight", "total", "normed")
def add_norm_kernel(
    x: tl.tensor, update: tl.tensor, weight: tl.tensor, total: tl.tensor, normed: tl.tensor,
    rows: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, STYLE: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    offset, mask = row * SIZE + column, (row < rows) & (column < SIZE)
    values = tl.load(x + offset, mask=mask, other=0.0)
    if update is not None:
        # Rounded first: backward, and the next layer, see only the stored sum.
        values = (values.to(tl.float32) + _load_float32(update + offset, mask)).to(values.dtype)
        tl.store(total + offset, values, mask=mask)
    values = _centre(values.to(tl.float32), mask, SIZE, STYLE)
    gain = _load_gain(weight + column, column < SIZE, STYLE)
    tl.store(normed + offset, values * _rstd(values, eps, SIZE) * gain, mask=mask)


@jit("total", "weight", "grad_total", "grad_normed", "grad_x", "partial_sums")
def add_norm_backward_kernel(
    total: tl.tensor, weight: tl.tensor, grad_total: tl.tensor, grad_normed: tl.tensor,
    grad_x: tl.tensor, partial_sums: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, STYLE: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Store `grad_x = grad_total + rms_norm_backward(grad_normed)`, which is also the gradient of `update`.

    Subtracting the mean is a symmetric linear map, so the backward of a centred norm ends with the same step.
    """
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    gain = _load_gain(weight + column[None, :], column[None, :] < SIZE, STYLE)
    dw_sum = tl.full([WIDTH], 0.0, tl.float32)
    for tile in range(TILES):
        row = (program * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        offset, mask = row * SIZE + column[None, :], (row < rows) & (column[None, :] < SIZE)
        values = _centre(_load_float32(total + offset, mask), mask, SIZE, STYLE)
        dy = _load_float32(grad_normed + offset, mask)
        dx, dw = _rms_norm_backward(dy, values, gain, eps, SIZE)
        dx = _centre(dx, mask, SIZE, STYLE)
        tl.store(grad_x + offset, dx + tl.load(grad_total + offset, mask=mask).to(tl.float32), mask=mask)
        dw_sum += dw
    if partial_sums is not None:
        tl.store(partial_sums + program * SIZE + column, dw_sum, mask=column < SIZE)


def _norm_config(x: Tensor, style: NormStyle) -> tuple[dict[str, Any], list[Tiles]]:
    """Return the norm kernels' constants, and the warps to choose from: 8 or 16 numbers a thread."""
    width = triton.next_power_of_2(x.shape[1])
    rows = max(1, _NORM_TILE_ELEMENTS // width)
    choices = [{"num_warps": min(16, rows * width // (32 * per_thread))} for per_thread in (16, 8)]
    return {"SIZE": x.shape[1], "WIDTH": width, "ROWS": rows, "STYLE": style}, choices


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor | None, weight: Tensor, eps: float, style: NormStyle
    ) -> tuple[Tensor, Tensor]:
        total, normed = x if update is None else torch.empty_like(x), torch.empty_like(x)
        constants, choices = _norm_config(x, style)
        programs = triton.cdiv(len(x), constants["ROWS"])
        outputs = None if update is None else total, normed
        launch(add_norm_kernel, choices, lambda _: programs, x, update, weight, *outputs, len(x), eps, **constants)
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.style = eps, style
        return total, normed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_total: Tensor, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        _, trains_update, trains_weight, *_ = ctx.needs_input_grad
        constants, choices = _norm_config(total, ctx.style)
        tiles = _TILES_A_PARTIAL_SUM if trains_weight else 1
        programs, grad_x = triton.cdiv(len(total), constants["ROWS"] * tiles), torch.empty_like(total)
        partial_sums = total.new_empty(programs, len(weight), dtype=torch.float32) if trains_weight else None
        tensors = total, weight, aligned(grad_total), aligned(grad_normed), grad_x, partial_sums
        constants["TILES"] = tiles
        launch(add_norm_backward_kernel, choices, lambda _: programs, *tensors, len(total), ctx.eps, **constants)
        grad_weight = None if partial_sums is None else partial_sums.sum(0)
        return grad_x, grad_x if trains_update else None, grad_weight, None, None


def add_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, style: NormStyle) -> tuple[Tensor, Tensor]:
    update = None if update is None else aligned(update)
    return _AddNorm.apply(aligned(x), update, aligned(weight), eps, style)


# RoPE, with the norms of q and k

_ROPE_TILE_ELEMENTS = 1024
_ROPE_CHOICES = [{"num_warps": 4}, {"num_warps": 2}]
_ROPE_INPUTS = "cosines", "sines", "qkv", "q_weight", "k_weight"


@triton.jit
def _rope_tile(
    rows: tl.tensor, KV: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return this program's key head and rows, a head's columns in order and swapped, and their mask.

    A program takes one key head and the query heads of its group, so that they share the loads of `cos` and `sin`.
    """
    row = (tl.program_id(0) // KV).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    return tl.program_id(0) % KV, row, column, (column + D // 2) % D, (row < rows) & (column < D)


@triton.jit
def _load_swapped(
    head: tl.tensor, column: tl.tensor, swapped: tl.tensor, mask: tl.tensor, STYLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load a head x, and return x and swap(x)."""
    x = _load_float32(head + column, mask)
    if STYLE == "interleaved":  # in registers, since neighbours in reverse would be loaded one by one
        even, odd = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
        x_swapped = tl.reshape(tl.join(odd, even), x.shape)
    else:
        x_swapped = _load_float32(head + swapped, mask)
    return x, x_swapped


@triton.jit
def _rope_forward(
    head: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    column: tl.tensor, swapped: tl.tensor, mask: tl.tensor, eps: tl.tensor, D: tl.constexpr, STYLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `x * cos + swap(x) * sin` for one head, with its norm before or after."""
    x, x_swapped = _load_swapped(head, column, swapped, mask, STYLE)
    if weight is None:
        rotated = x * cos + x_swapped * sin
    elif STYLE == "norm_last":
        rotated = x * cos + x_swapped * sin
        rotated *= _rstd(rotated, eps, D) * _load_gain(weight + column, column < D, STYLE)
    else:
        rstd = _rstd(x, eps, D)
        x = x * rstd * _load_gain(weight + column, column < D, STYLE)
        rotated = x * cos + x_swapped * rstd * _load_gain(weight + swapped, column < D, STYLE) * sin
    return rotated


@triton.jit
def _rope_backward(
    grad_output: tl.tensor, qkv: tl.tensor, head: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    column: tl.tensor, swapped: tl.tensor, mask: tl.tensor, eps: tl.tensor, D: tl.constexpr, STYLE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the gradients of the head at offset `head` and of the norm's weight.

    A rotation's transpose rotates back: `dx = dy * cos - swap(dy) * sin`.
    """
    dy, dy_swapped = _load_swapped(grad_output, column, swapped, mask, STYLE)
    if weight is None:
        dx, dw = dy * cos - dy_swapped * sin, 0.0
    elif STYLE == "norm_last":  # the swapped gradient comes from the same steps on swapped inputs
        x, x_swapped = _load_swapped(qkv + head, column, swapped, mask, STYLE)
        gain, gain_swapped = _load_swapped(weight, column, swapped, column < D, STYLE)
        d_rotated, dw = _rms_norm_backward(dy, x * cos + x_swapped * sin, gain, eps, D)
        d_rotated_swapped, _ = _rms_norm_backward(dy_swapped, x_swapped * cos - x * sin, gain_swapped, eps, D)
        dx = d_rotated * cos - d_rotated_swapped * sin
    else:
        x, gain = _load_float32(qkv + head + column, mask), _load_gain(weight + column, column < D, STYLE)
        dx, dw = _rms_norm_backward(dy * cos - dy_swapped * sin, x, gain, eps, D)
    return dx, dw


@jit(*_ROPE_INPUTS, "q", "k")
def rope_kernel(
    cosines: tl.tensor, sines: tl.tensor, qkv: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    q: tl.tensor, k: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, STYLE: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, row, column, swapped, mask = _rope_tile(rows, KV, D, WIDTH, ROWS)
    cos, sin = _load_float32(cosines + row * D + column, mask), _load_float32(sines + row * D + column, mask)
    heads = qkv + row * ((GROUP + 2) * KV * D)
    for member in range(GROUP):
        head = kv_head * GROUP + member
        rotated = _rope_forward(heads + head * D, q_weight, cos, sin, column, swapped, mask, eps, D, STYLE)
        tl.store(q + (row * KV * GROUP + head) * D + column, rotated, mask=mask)
    k_head = heads + (KV * GROUP + kv_head) * D
    rotated = _rope_forward(k_head, k_weight, cos, sin, column, swapped, mask, eps, D, STYLE)
    tl.store(k + (row * KV + kv_head) * D + column, rotated, mask=mask)


@jit(*_ROPE_INPUTS, "grad_q", "grad_k", "grad_v", "grad_qkv", "partial_sums")
def rope_backward_kernel(
    cosines: tl.tensor, sines: tl.tensor, qkv: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    grad_q: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor, grad_qkv: tl.tensor, partial_sums: tl.tensor,
    rows: tl.tensor, eps: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, STYLE: tl.constexpr,
) -> None:  # fmt: skip
    """Store the gradients of q, k and v side by side, as their projection wants them."""
    kv_head, row, column, swapped, mask = _rope_tile(rows, KV, D, WIDTH, ROWS)
    cos, sin = _load_float32(cosines + row * D + column, mask), _load_float32(sines + row * D + column, mask)
    first_head, dw_q = row * ((GROUP + 2) * KV * D), tl.full([WIDTH], 0.0, tl.float32)
    for member in range(GROUP):
        head = kv_head * GROUP + member
        grad_head, offset = grad_q + (row * KV * GROUP + head) * D, first_head + head * D
        dx, dw = _rope_backward(grad_head, qkv, offset, q_weight, cos, sin, column, swapped, mask, eps, D, STYLE)
        tl.store(grad_qkv + offset + column, dx, mask=mask)
        dw_q += dw
    kv_offset, offset = (row * KV + kv_head) * D, first_head + (KV * GROUP + kv_head) * D
    dx, dw_k = _rope_backward(grad_k + kv_offset, qkv, offset, k_weight, cos, sin, column, swapped, mask, eps, D, STYLE)
    tl.store(grad_qkv + offset + column, dx, mask=mask)
    tl.store(grad_qkv + offset + KV * D + column, tl.load(grad_v + kv_offset + column, mask=mask), mask=mask)
    if partial_sums is not None:
        sums = partial_sums + tl.program_id(0).to(tl.int64) * 2 * D + column
        tl.store(sums, dw_q[None, :], mask=column < D)
        tl.store(sums + D, dw_k[None, :], mask=column < D)


def _rope_config(q: Tensor, k: Tensor, style: RopeStyle) -> tuple[dict[str, Any], int]:
    """Return the RoPE kernels' constants, and their number of programs."""
    rows, kv_heads, head_dim = k.shape
    width = triton.next_power_of_2(head_dim)
    tile_rows = max(1, _ROPE_TILE_ELEMENTS // width)
    constants = {"KV": kv_heads, "GROUP": q.shape[1] // kv_heads, "D": head_dim, "WIDTH": width, "ROWS": tile_rows}
    return constants | {"STYLE": style}, triton.cdiv(rows, tile_rows) * kv_heads


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        kv_heads: int,
        q_weight: Any,
        k_weight: Any,
        eps: float,
        style: RopeStyle,
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, heads, head_dim = qkv.shape
        q, k = qkv.new_empty(rows, heads - 2 * kv_heads, head_dim), qkv.new_empty(rows, kv_heads, head_dim)
        constants, programs = _rope_config(q, k, style)
        tensors = cos, sin, qkv, q_weight, k_weight, q, k
        launch(rope_kernel, _ROPE_CHOICES, lambda _: programs, *tensors, rows, eps, **constants)
        ctx.save_for_backward(cos, sin, None if q_weight is None else qkv, q_weight, k_weight)  # only a norm needs qkv
        ctx.eps, ctx.style = eps, style
        return q, k, qkv[:, -kv_heads:]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grad_q, grad_k, grad_v = map(aligned, grad_outputs)
        (rows, heads, head_dim), (constants, programs) = grad_q.shape, _rope_config(grad_q, grad_k, ctx.style)
        grad_qkv = grad_q.new_empty(rows, heads + 2 * grad_k.shape[1], head_dim)
        trains_norms = any(ctx.needs_input_grad[4:])
        partial_sums = grad_q.new_empty(programs, 2, head_dim, dtype=torch.float32) if trains_norms else None
        tensors = *ctx.saved_tensors, grad_q, grad_k, grad_v, grad_qkv, partial_sums
        launch(rope_backward_kernel, _ROPE_CHOICES, lambda _: programs, *tensors, rows, ctx.eps, **constants)
        grad_q_weight, grad_k_weight = (None, None) if partial_sums is None else partial_sums.sum(0)
        return grad_qkv, None, None, None, grad_q_weight, grad_k_weight, None, None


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
    weights = (None if weight is None else aligned(weight) for weight in (q_weight, k_weight))
    return _Rope.apply(aligned(qkv), aligned(cos), aligned(sin), kv_heads, *weights, eps, style)


# SwiGLU and GeGLU, alone and between two LoRA projections

_GELU_LINEAR, _GELU_CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(1.5957691216057308 * 0.044715)
_RANK_UNIT, _RANK_TILE = tl.constexpr(RANK_UNIT), tl.constexpr(32)
Factors = tuple[Tensor, Tensor]  # of a low-rank term


@triton.jit
def _low_rank_term(
    left: tl.tensor, right: tl.tensor, rank: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor,
    INNER: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a tile of `left` [rows, rank] times `right`: [rank, INNER], or [INNER, rank] if TRANSPOSED."""
    acc = tl.full([row.shape[0], column.shape[1]], 0.0, tl.float32)
    for start in run_time_range(0, rank, _RANK_TILE):
        index = start + tl.arange(0, _RANK_TILE)
        lefts = tl.load(left + row * rank + index[None, :], mask=(row < rows) & (index[None, :] < rank), other=0.0)
        offset = column * rank + index[:, None] if TRANSPOSED else index[:, None] * INNER + column
        acc = dot(lefts, tl.load(right + offset, mask=(index[:, None] < rank) & (column < INNER), other=0.0), acc)
    return acc


@jit("gate_up", "grad_output", "out", "low", "blocks", "grad_low", "down_a")
def swiglu_kernel(
    gate_up: tl.tensor, grad_output: tl.tensor, out: tl.tensor, rows: tl.tensor,
    low: tl.tensor, blocks: tl.tensor, rank: tl.tensor, grad_low: tl.tensor, down_a: tl.tensor, down_rank: tl.tensor,
    INNER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Store y in `out`, or if there is a `grad_output`, the gradients of gate and up side by side.

    Both activations are `gate * sigmoid(z)`. For SiLU, z is the gate. For GELU in its tanh form, z is
    `sqrt(8 / pi) * (gate + 0.044715 * gate^3)`, since 1 + tanh(x) = 2 sigmoid(2 x). With z' = dz / d gate:

        y         = gate * sigmoid * up
        grad_up   = dy * sigmoid * gate
        grad_gate = dy * sigmoid * up * (1 + gate * z' * (1 - sigmoid))

    For `_LoraMlp`, the kernel first adds a low-rank term to each of its inputs. Ranks are counted in RANK_UNITs.
    """
    per_row = (INNER + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // per_row).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % per_row * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    offset, mask = row * 2 * INNER + column, (row < rows) & (column < INNER)
    gate = _load_float32(gate_up + offset, mask)
    up = _load_float32(gate_up + offset + INNER, mask)
    if low is not None:
        rank *= _RANK_UNIT
        gate += _low_rank_term(low, blocks, rank, row, column, rows, INNER, True)
        up += _low_rank_term(low, blocks + INNER * rank, rank, row, column, rows, INNER, True)
    if ACTIVATION == "silu":
        sigmoid, gate_dz = tl.sigmoid(gate), gate
    else:
        cubic = gate * gate * gate * _GELU_CUBIC
        sigmoid, gate_dz = tl.sigmoid(gate * _GELU_LINEAR + cubic), gate * _GELU_LINEAR + 3 * cubic
    if grad_output is None:
        tl.store(out + row * INNER + column, gate * sigmoid * up, mask=mask)
    else:
        dy = _load_float32(grad_output + row * INNER + column, mask)
        if grad_low is not None:
            dy += _low_rank_term(grad_low, down_a, down_rank * _RANK_UNIT, row, column, rows, INNER, False)
        dy_sigmoid = dy * sigmoid
        tl.store(out + offset, dy_sigmoid * up * (1 + gate_dz * (1 - sigmoid)), mask=mask)  # grad_gate
        tl.store(out + offset + INNER, dy_sigmoid * gate, mask=mask)  # grad_up


def _swiglu_choices(inner: int, dtype: torch.dtype, has_products: bool) -> list[Tiles]:
    if not has_products:
        columns = min(1024, triton.next_power_of_2(inner))
        sizes = [(elements // columns, columns, warps) for elements, warps in ((2048, 4), (1024, 4), (4096, 8))]
    elif INTERPRETED:  # the interpreter takes as long for a large tile as for a small one
        sizes = [(256, 256, 4)]
    else:  # nearly square, since a tile reads a factor's row for each of its rows and columns
        sizes = [(32, 64, 8)] if dtype == torch.float32 else [(64, 64, 4), (32, 128, 4), (64, 128, 8)]
    return [{"ROWS": rows, "COLUMNS": columns, "num_warps": warps, "num_stages": 1} for rows, columns, warps in sizes]


def _factor_arguments(factors: Factors | None) -> tuple[Any, ...]:
    if factors is None:
        return None, None, None
    left, right = factors
    return aligned(left), aligned(right), left.shape[1] // RANK_UNIT


def run_swiglu(
    gate_up: Tensor,
    grad_output: Tensor | None,
    activation: Activation,
    term: Factors | None = None,
    grad_term: Factors | None = None,
) -> Tensor:
    """Return the result of SwiGLU, or with `grad_output` the gradient of `gate_up`.

    `term` is `low` [N, rank] and `blocks` [2 I, rank], and adds `low blocks^T` to `gate_up`. `grad_term` is
    [N, rank] and [rank, I], and adds their product to `grad_output`.
    """
    rows, inner = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, inner if grad_output is None else 2 * inner)
    launch(
        swiglu_kernel,
        _swiglu_choices(inner, gate_up.dtype, term is not None),
        lambda tiles: triton.cdiv(rows, tiles["ROWS"]) * triton.cdiv(inner, tiles["COLUMNS"]),
        *(gate_up, grad_output, out, rows, *_factor_arguments(term), *_factor_arguments(grad_term)),
        INNER=inner,
        ACTIVATION=activation,
    )
    return out


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        return run_swiglu(gate_up, None, activation)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        return run_swiglu(gate_up, aligned(grad_output), ctx.activation), None


def swiglu(gate_up: Tensor, activation: Activation) -> Tensor:
    return _SwiGlu.apply(aligned(gate_up), activation)


class _LoraMlp(torch.autograd.Function):
    """A gated MLP with LoRA on both projections. `lora.py` has the mathematics.

    There a low-rank term is written to memory, and the base product reads it back. The two widest terms, those of
    `gate_up` and of the activation's gradient, feed only the SwiGLU kernel. So here that kernel computes them from
    their factors, tile by tile, and they never reach memory.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: LoraProjection, down: LoraProjection, activation: Activation, *_: Tensor
    ) -> Tensor:
        """The adapters' weights are passed again at the end, so that autograd asks for their gradients."""
        (up_a, up_blocks), (down_a, down_blocks) = cast_weights(up.lora, x.dtype), cast_weights(down.lora, x.dtype)
        base, up_low = F.linear(x, materialize(up.weight), up.bias), torch.mm(x, up_a.T)
        gated = run_swiglu(base, None, activation, (up_low, up_blocks))
        down_low = torch.mm(gated, down_a.T)
        ctx.activation, ctx.part_scales = activation, (up.lora.part_scales, down.lora.part_scales)
        ctx.up_weight, ctx.down_weight = up.weight, down.weight
        ctx.save_for_backward(x, up_low, up_a, up_blocks, base, gated, down_low, down_a, down_blocks)
        return base_plus_lora(gated, down.weight, down.bias, down_low, down_blocks)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, up_low, up_a, up_blocks, base, gated, down_low, down_a, down_blocks = ctx.saved_tensors
        grad_down_low = torch.mm(grad_output, down_blocks)
        grad_gated = torch.mm(grad_output, materialize(ctx.down_weight))
        grad_gate_up = run_swiglu(base, grad_gated, ctx.activation, (up_low, up_blocks), (grad_down_low, down_a))
        del grad_gated
        grad_up_low, grad_x = torch.mm(grad_gate_up, up_blocks), None
        if ctx.needs_input_grad[0]:
            grad_x = torch.mm(grad_up_low, up_a).addmm_(grad_gate_up, materialize(ctx.up_weight))
        grad_up = mm_float32(grad_up_low.T, x), lora_grad_b(grad_gate_up, up_low, ctx.part_scales[0])
        grad_down = mm_float32(grad_down_low.T, gated), lora_grad_b(grad_output, down_low, ctx.part_scales[1])
        return grad_x, None, None, None, *grad_up, *grad_down


def lora_mlp(x: Tensor, gate_up: LoraProjection, down: LoraProjection, activation: Activation) -> Tensor:
    gate_up.require_frozen()
    down.require_frozen()
    return _LoraMlp.apply(x, gate_up, down, activation, gate_up.lora.a, gate_up.lora.b, down.lora.a, down.lora.b)
