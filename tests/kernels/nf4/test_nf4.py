"""NF4 against its definition. `tests/peers` compares it with bitsandbytes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpl_kernels import nf4
from tests.support.nf4 import rounded_to_nf4
from tests.support.triton_on_a_cpu import IS_INTERPRETED


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@settings(max_examples=6)
@given(rows=st.integers(1, 70), columns=st.sampled_from([8, 48, 64, 200]), seed=st.integers(0, 99))
def test_each_weight_becomes_the_nearest_level_of_its_block(where, dtype, rows, columns, seed):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(8 * rows, columns, generator=generator) * 10 ** torch.randn(
        8 * rows, 1, generator=generator
    ).clamp(-2, 2)
    weight.view(-1, 64)[seed % rows] = 0
    codes, scales = nf4.quantize(weight.to(where.device))
    assert codes.nbytes + scales.nbytes == weight.numel() * 4.5 / 8
    restored = nf4.dequantize(codes, scales, dtype, where.backend).cpu()
    is_near = torch.isclose(restored.double(), rounded_to_nf4(weight), max(1e-5, torch.finfo(dtype).eps), 1e-7)
    assert restored.dtype == dtype and (~is_near).sum() <= 1  # one may lie at a midpoint, to float32's precision
    if not (IS_INTERPRETED and dtype == torch.bfloat16):  # which the interpreter truncates
        assert torch.equal(restored, nf4.dequantize(codes.cpu(), scales.cpu(), dtype, "torch"))
