"""Triton functions that several kernels call, including the two where the interpreter needs other code than a GPU."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# A running maximum starts finite, since a first tile may hold only -inf, and -inf minus -inf is NaN.
VERY_NEGATIVE = tl.constexpr(-1e30)


def _interpreted_range(start: tl.tensor, stop: tl.tensor, step: int) -> range:
    """Unwrap the bounds by hand: with numpy 2.4, Triton 3.6's interpreter cannot turn them into Python numbers."""
    return range(*(int(tl.cast(bound, tl.int64).handle.data.item()) for bound in (start, stop, step)))


# A loop to a bound that is known only at run time. A `while` would do as well, but a GPU would not prefetch in it.
run_time_range = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Return `acc + left @ right` in float32, with `left` first rounded to the dtype of `right`. `acc` may be None."""
    left = left.to(right.dtype)
    if INTERPRETED:  # the interpreter multiplies bfloat16's bit patterns as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, acc, input_precision="ieee")


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Triton has no tanh that also runs in the interpreter. Near 0 the quotient cancels, so a series takes over."""
    small = tl.exp(-2 * tl.abs(x))
    quotient = (1 - small) / (1 + small)
    square = tl.minimum(x * x, 1.0)
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(tl.abs(x) < 0.2, series, tl.where(x < 0, -quotient, quotient))
