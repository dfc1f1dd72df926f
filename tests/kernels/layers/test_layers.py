"""The parts of a decoder layer on both backends, against their formulas in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from cpl_kernels import layers
from cpl_kernels.layers.lora import cast_together
from tests.kernels.helpers import FLOATS, error, pairwise, run

EPS = 1e-2  # large enough to show in the result


def rms_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * weight


def joined(outputs):
    return torch.cat([output.flatten(1) for output in outputs], 1)


def assert_right(where, ours, formula, inputs, dtype):
    """Every result is within a few roundings of the exact one."""
    grad_output = where.randn(*formula(*(x.double() for x in inputs)).shape, seed=99, dtype=dtype)
    for got, wanted in zip(
        run(ours, inputs, grad_output), run(formula, inputs, grad_output, torch.float64), strict=True
    ):
        assert error(got, wanted) <= 2.5 * where.rounding(dtype) + 3e-7


@pytest.mark.parametrize(
    ("dtype", "rows", "size", "adds", "trains"),
    pairwise([(1, 8), (300, 48), (19, 2560)], [(True, True), (False, True), (True, False)]),
)
def test_residual_with_norm(where, dtype, rows, size, adds, trains):
    x, update, weight = (
        where.randn(*shape, seed=n, dtype=dtype) for n, shape in enumerate([(rows, size)] * 2 + [(size,)])
    )

    def function(norm):
        return lambda x, *rest: joined(norm(x, rest[0] if adds else None, rest[-1] if trains else weight))

    def formula(x, update, weight):
        total = x if update is None else x + update
        return total, rms_norm(total, weight)

    ours = function(lambda *inputs: layers.add_norm(*inputs, EPS, where.backend))
    assert_right(where, ours, function(formula), [x, *[update] * adds, *[weight] * trains], dtype)


@pytest.mark.parametrize(
    ("dtype", "rows", "heads", "kv_heads", "size", "norms"),
    pairwise([(1, 1, 1, 4), (70, 6, 2, 24), (11, 4, 2, 128)], [("none",), ("frozen",), ("trained",)]),
)
def test_norm_with_rope(where, dtype, rows, heads, kv_heads, size, norms):
    qkv, weights = where.randn(rows, heads + 2 * kv_heads, size, dtype=dtype), where.randn(2, size, seed=1, dtype=dtype)
    angles = 3 * where.randn(rows, size // 2, seed=2)
    frozen_weights = (None, None) if norms == "none" else weights

    def ours(qkv, weights=frozen_weights):
        return joined(
            layers.apply_rope(qkv, *layers.rope_cos_sin(angles, dtype), kv_heads, *weights, EPS, where.backend)
        )

    def formula(qkv, weights=frozen_weights):
        def rotated(x, weight):
            x = x if weight is None else rms_norm(x, weight)
            z = torch.complex(*x.chunk(2, 2)) * torch.exp(1j * angles.double())[:, None]
            return torch.cat([z.real, z.imag], 2)

        q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
        return joined([rotated(q, weights[0]), rotated(k, weights[1]), v])

    assert_right(where, ours, formula, [qkv, weights] if norms == "trained" else [qkv], dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("style", ["offset", "centred"])
def test_the_other_norm_styles(where, dtype, style):
    def formula(x, update, weight):
        total = x + update
        if style == "offset":
            return joined([total, rms_norm(total, 1 + weight)])
        return joined([total, rms_norm(total - total.mean(1, keepdim=True), weight)])

    inputs = [1 + where.randn(*shape, seed=n, dtype=dtype) for n, shape in enumerate([(70, 48), (70, 48), (48,)])]
    assert_right(where, lambda *xs: joined(layers.add_norm(*xs, EPS, where.backend, style)), formula, inputs, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("style", ["offset", "norm_last", "interleaved"])
def test_the_other_rope_styles(where, dtype, style):
    angles, amplitude = 3 * where.randn(40, 12, seed=2), 1.25
    phase = amplitude * torch.exp(1j * angles.double())[:, None]

    def ours(qkv, weights=(None, None)):
        cos_sin = layers.rope_cos_sin(angles, dtype, style, amplitude)
        return joined(layers.apply_rope(qkv, *cos_sin, 2, *weights, EPS, where.backend, style))

    def head(x, weight):
        if style == "interleaved":
            return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * phase)
        z = torch.complex(*(rms_norm(x, 1 + weight) if style == "offset" else x).chunk(2, 2)) * phase
        rotated = torch.cat([z.real, z.imag], 2)
        return rotated if style == "offset" else rms_norm(rotated, weight)

    def formula(qkv, weights=(None, None)):
        q, k, v = qkv.split([6, 2, 2], 1)
        return joined([head(q, weights[0]), head(k, weights[1]), v])

    inputs = [where.randn(40, 10, 24, dtype=dtype), where.randn(2, 24, seed=1, dtype=dtype)]
    assert_right(where, ours, formula, inputs[:1] if style == "interleaved" else inputs, dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("spread", [2, 50])
def test_geglu(where, dtype, spread):
    def formula(gate_up):
        gate, up = gate_up.chunk(2, 1)
        return gate * (1 + ((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) / 2 * up

    gate_up = (spread * where.randn(30, 96)).to(dtype)
    assert_right(where, lambda x: layers.swiglu(x, where.backend, "gelu_pytorch_tanh"), formula, [gate_up], dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "inner", "spread"), [(2, 1, 1), (70, 48, 3), (5, 2432, 1), (9, 48, 50)])
def test_swiglu(where, dtype, rows, inner, spread):
    def formula(gate_up):
        return gate_up[:, :inner] * gate_up[:, :inner].sigmoid() * gate_up[:, inner:]

    gate_up = (spread * where.randn(2 * inner, rows)).to(dtype).T
    assert_right(where, lambda x: layers.swiglu(x, where.backend), formula, [gate_up], dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("parts", [[(0, 40)], [(0, 24), (24, 32), (32, 40)], [(0, 24), (32, 40)], [(24, 32)]], ids=str)
@pytest.mark.parametrize(("with_bias", "cast_before"), [(False, True), (True, False)])
def test_lora(where, dtype, parts, with_bias, cast_before):
    x, weight = where.randn(33, 24, dtype=dtype), where.randn(40, 24, seed=1, dtype=dtype)
    bias = where.randn(40, seed=2, dtype=dtype) if with_bias else None
    part_scales = torch.zeros(40, len(parts), 1, device=where.device)
    for part, (start, stop) in enumerate(parts):
        part_scales[start:stop, part] = 0.75

    def ours(x, a, b):
        lora = layers.LoraWeights(a, b, part_scales)
        cast = cast_together([lora], dtype)[0] if cast_before else None
        return layers.lora_linear(x, weight, bias, lora._replace(cast=cast), where.backend)

    def formula(x, a, b):
        y = x @ weight.double().T + (0 if bias is None else bias)
        for (start, stop), part_a in zip(parts, a.split(4), strict=True):
            y[:, start:stop] += 0.75 * x @ part_a.T @ b[start:stop].T
        return y

    assert_right(where, ours, formula, [x, where.randn(4 * len(parts), 24, seed=3), where.randn(40, 4, seed=4)], dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "inner", "rank", "parts", "activation"), [(1, 8, 8, 1, "silu"), (70, 150, 40, 2, "gelu_pytorch_tanh")]
)
def test_an_mlp_with_its_adapters(where, dtype, rows, inner, rank, parts, activation):
    """With one part, only the gate has an adapter."""
    shapes = [(2 * inner, 24), (2 * inner,), (24, inner), (24,)]
    frozen = [where.randn(*shape, seed=n, dtype=dtype) / 4 for n, shape in enumerate(shapes)]
    shapes = [(parts * rank, 24), (2 * inner, rank), (rank, inner), (24, rank)]
    adapters = [where.randn(*shape, seed=5 + n) / 4 for n, shape in enumerate(shapes)]
    part_scales = 0.75 * torch.eye(2, parts, device=where.device).repeat_interleave(inner, 0)[:, :, None]

    def ours(x, up_a, up_b, down_a, down_b):
        gate_up = layers.LoraProjection(*frozen[:2], layers.LoraWeights(up_a, up_b, part_scales))
        down = layers.LoraProjection(
            *frozen[2:], layers.LoraWeights(down_a, down_b, part_scales.new_full((24, 1, 1), 0.5))
        )
        return layers.lora_mlp(x, gate_up, down, where.backend, activation)

    def formula(x, up_a, up_b, down_a, down_b):
        halves = list(F.linear(x, *(tensor.double() for tensor in frozen[:2])).chunk(2, 1))
        for part, (a, b) in enumerate(zip(up_a.chunk(parts), up_b.chunk(2), strict=False)):
            halves[part] = halves[part] + 0.75 * x @ a.T @ b.T
        gated = (F.silu if activation == "silu" else partial(F.gelu, approximate="tanh"))(halves[0]) * halves[1]
        return F.linear(gated, *(tensor.double() for tensor in frozen[2:])) + 0.5 * gated @ down_a.T @ down_b.T

    inputs, grad_output = [where.randn(rows, 24, seed=9, dtype=dtype), *adapters], where.randn(rows, 24, dtype=dtype)
    for got, wanted in zip(
        run(ours, inputs, grad_output), run(formula, inputs, grad_output, torch.float64), strict=True
    ):
        assert error(got, wanted) <= 4 * where.rounding(dtype) + 5e-7


def test_the_fused_lora_product_refuses_a_trained_base(triton_device):
    x = torch.zeros(2, 2, device=triton_device)
    with pytest.raises(ValueError, match="freeze them"):
        layers.lora_linear(x, x.clone().requires_grad_(), None, layers.LoraWeights(x, x, x[:, :1, None]), "triton")
