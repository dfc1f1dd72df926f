"""SwiGLU, or GeGLU, in one kernel each way. `_torch_layers.swiglu` is its twin.

Both activations are gate * s, with s = sigmoid(z), whose slope is s (1 - s). For SiLU z is the gate. For GELU in its
tanh form it is sqrt(8 / pi) (gate + 0.044715 gate^3), since 1 + tanh(x) = 2 sigmoid(2 x). With z' its slope:

    y = gate * s * up,  d up = dy * gate * s,  d gate = dy * up * s * (1 + gate * z' * (1 - s))

Gate and up lie side by side, and so do their gradients. Only they are kept for backward.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._styles import Activation
from ._tuning import launch

_LINEAR, _CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit(do_not_specialize=["rows"])
def swiglu_kernel(
    gate_up: tl.tensor, upstream: tl.tensor, out: tl.tensor, rows: tl.tensor,
    INNER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """`out` gets the result, or with an `upstream` gradient, that of `gate_up`."""
    across = (INNER + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    place, inside = row * 2 * INNER + column, (row < rows) & (column < INNER)
    gate = tl.load(gate_up + place, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + place + INNER, mask=inside, other=0.0).to(tl.float32)
    if ACTIVATION == "silu":
        opening, lever = tl.sigmoid(gate), gate
    else:
        cubic = gate * gate * gate * _CUBIC
        opening, lever = tl.sigmoid(gate * _LINEAR + cubic), gate * _LINEAR + 3 * cubic
    if upstream is None:
        tl.store(out + row * INNER + column, gate * opening * up, mask=inside)
    else:
        pull = tl.load(upstream + row * INNER + column, mask=inside, other=0.0).to(tl.float32) * opening
        tl.store(out + place, pull * up * (1 + lever * (1 - opening)), mask=inside)
        tl.store(out + place + INNER, pull * gate, mask=inside)


def _run(gate_up: Tensor, upstream: Tensor | None, out: Tensor, activation: Activation) -> Tensor:
    rows, inner = len(gate_up), gate_up.shape[1] // 2
    columns = min(1024, triton.next_power_of_2(inner))
    launch(
        swiglu_kernel,
        [{"ROWS": elements // columns, "num_warps": warps} for elements, warps in ((2048, 4), (1024, 4), (4096, 8))],
        lambda tiles: triton.cdiv(rows, tiles["ROWS"]) * triton.cdiv(inner, columns),
        *(gate_up, upstream, out, rows),
        INNER=inner,
        COLUMNS=columns,
        ACTIVATION=activation,
    )
    return out


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        return _run(gate_up, None, gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2), activation)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        return _run(gate_up, upstream.contiguous(), torch.empty_like(gate_up), ctx.activation), None


def swiglu(gate_up: Tensor, activation: Activation) -> Tensor:
    return _SwiGlu.apply(gate_up.contiguous(), activation)
