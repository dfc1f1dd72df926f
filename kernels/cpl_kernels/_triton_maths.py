"""Pieces that several kernels share, and the two places where Triton's interpreter needs other code than a GPU."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# A running peak starts finite, since a first tile may hold only -inf, and -inf minus -inf is NaN.
FAR_BELOW = tl.constexpr(-1e30)


def _interpreted_range(start: tl.tensor, stop: tl.tensor, step: int) -> range:
    """With numpy 2.4, Triton 3.6's interpreter cannot turn a bound into a Python number."""
    return range(*(int(tl.cast(bound, tl.int64).handle.data.item()) for bound in (start, stop, step)))


# A loop to a bound that is known only at run time. A `while` would do as well, but a GPU would not prefetch in it.
run_time_range = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right` in float32, with `left` first rounded to the type of `right`. `total` may be None."""
    left = left.to(right.dtype)
    if INTERPRETED:  # which multiplies bfloat16's bit patterns as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Triton has none that also runs in the interpreter. Near 0 the quotient cancels, so a series takes over."""
    small = tl.exp(-2 * tl.abs(x))
    quotient = (1 - small) / (1 + small)
    square = tl.minimum(x * x, 1.0)
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(tl.abs(x) < 0.2, series, tl.where(x < 0, -quotient, quotient))


@triton.jit
def read_gain(places: tl.tensor, inside: tl.tensor, STYLE: tl.constexpr) -> tl.tensor:
    """What a norm multiplies by, in float32."""
    gain = tl.load(places, mask=inside, other=0.0).to(tl.float32)
    if STYLE == "offset":
        gain += 1.0
    return gain


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, 1] for float32 rows that are 0 beyond WIDTH."""
    return tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]


@triton.jit
def through_norm(
    upstream: tl.tensor, x: tl.tensor, weight: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of an RMS norm's input and, summed over these rows, of its weight.

    With r = 1 / sqrt(mean(x^2) + eps), n = r x and y = w n, dr/dx is -r^2 n / WIDTH. So with g = w dy:
    dx = r (g - n mean(g n)), and dw = sum of n dy.
    """
    r = inverse_rms(x, eps, WIDTH)
    normed, pull = x * r, upstream * weight
    return r * (pull - normed * (tl.sum(pull * normed, 1) / WIDTH)[:, None]), tl.sum(upstream * normed, 0)
