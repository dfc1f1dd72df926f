"""The check that each Triton kernel runs at its first use, and what follows a failure."""

import warnings
from functools import partial
from pkgutil import resolve_name
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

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
from cpl_kernels._common import backends, self_check
from cpl_kernels.attention import reference as attention_reference
from tests.kernels.helpers import assert_close, forget_checks
from tests.support.triton_on_a_cpu import IS_INTERPRETED


@pytest.fixture
def device(triton_device, monkeypatch):
    monkeypatch.setattr(backends, "default_backend", lambda device: "triton")
    forget_checks()
    yield triton_device
    forget_checks()


def kernel_calls(device, backend="triton", vocab=37, dtype=torch.float32, smoothing=0.0, softcap=None):
    """Return a small call of each kernel, by the kernel's name."""
    x = torch.linspace(-1, 1, 64, device=device).view(2, 32).to(dtype)
    gain, square = x[0], x.float().repeat(16, 1)
    part_scales, weight = square[:, :1, None], square.to(dtype)
    lora = layers.LoraWeights(square, square, part_scales)
    gate_up = layers.LoraProjection(weight, None, layers.LoraWeights(square[:8], square[:, :8], part_scales))
    down = layers.LoraProjection(weight[:, :16], None, layers.LoraWeights(square[:8, :16], square[:, :8], part_scales))
    qkv, cos_sin = x.repeat(1, 2).view(2, 4, 16), layers.rope_cos_sin(square[:2, :8], dtype)
    (q, k, v), tree = qkv.split([2, 1, 1], 1), pack_sequences([[1, 2]], device)
    table = decode.SlotTable(*torch.tensor([[0], [0], [0], [0], [1], [0]], device=device), max_sequences=1)
    head, index = torch.ones(vocab, 1, dtype=dtype, device=device), torch.zeros(1, dtype=torch.long, device=device)
    options = {"label_smoothing": smoothing, "backend": backend}
    return {
        "lora": lambda: layers.lora_linear(x, weight, None, lora, backend),
        "mlp": lambda: layers.lora_mlp(x / 10, gate_up, down, backend),
        "norm": lambda: torch.cat(layers.add_norm(x, x, gain, 1e-6, backend)),
        "swiglu": lambda: layers.swiglu(x, backend),
        "rope": lambda: torch.cat(layers.apply_rope(qkv, *cos_sin, 1, gain[:16], gain[16:], 1e-6, backend), 1),
        "attention": lambda: tree_attention(q, k, v, tree, softcap=softcap, backend=backend),
        "decode": lambda: decode.decode_attention(q[:1], torch.stack([k, v], 1), table, backend),
        "sampler": lambda: torch.stack(decode.block_weights(x, x[:, :1].float(), 7, 0.5, backend)),
        "rows": lambda: (
            linear_logprobs(head[:1], head, index, softcap=softcap, **options)
            + gather_logprobs(head.T, index, **options)
        ),
        "nf4": lambda: nf4.dequantize(*nf4.quantize(square), dtype, backend),
        "pairs": lambda: preference_loss(gain, index, index, **options),
    }


def use_everything(*arguments, **options):
    return [call() for call in kernel_calls(*arguments, **options).values()]


@pytest.mark.parametrize(
    ("dtype", "vocab", "smoothing", "softcap"),
    [(torch.float32, 1, 0.0, None), (torch.bfloat16, 37, 0.1, 30.0), (torch.float16, 8193, 0.1, None)],
)
def test_sound_kernels_pass_once_and_leave_the_random_state_alone(device, dtype, vocab, smoothing, softcap):
    state = torch.get_rng_state()
    for _ in range(2):
        results = use_everything(device, vocab=vocab, dtype=dtype, smoothing=smoothing, softcap=softcap)
        assert all(result.isfinite().all() for result in results)
        assert results[-1].item() == pytest.approx(0.693147)
    assert backends._checked_triton.cache_info().misses == len(results) + bool(softcap)
    assert torch.equal(torch.get_rng_state(), state)


def attention_check_error(device):
    from cpl_kernels.attention import triton_kernels

    (comparison,) = attention_reference.check_attention(
        torch.device(device), False, torch.bfloat16, 2, 64, 1, True, False
    )
    tiles = [{"QUERIES": 512, "KEYS": 256}] if IS_INTERPRETED else None
    with patch.object(triton_kernels, "_INTERPRETER_TILES", tiles):
        return comparison.worst_error(comparison.run(triton_kernels, *comparison.inputs), attention_reference)


def test_the_inputs_are_the_same_on_every_machine(device):
    (noise,) = self_check.random_tensors([(1000,)], torch.device(device), torch.float32)
    # The low 24 bits of each of the Mersenne Twister's numbers, as NumPy gives them.
    bits = np.random.RandomState(0).randint(2**32, size=1000, dtype=np.uint32) % 2**24
    assert noise.tolist() == ((bits / 2**24 - 0.5).astype(np.float32) * np.float32(12**0.5)).tolist()


@pytest.mark.slow
def test_attention_in_bfloat16_passes_with_a_margin_whatever_is_drawn(device, monkeypatch):
    """Each shape of a model has other inputs. Triton's interpreter truncates, which doubles the errors."""
    draw, errors = self_check.random_tensors, []
    for seed in range(10 if IS_INTERPRETED else 100):
        monkeypatch.setattr(attention_reference, "random_tensors", partial(draw, seed=seed))
        errors.append(attention_check_error(device))
    assert max(errors) < (0.8 if IS_INTERPRETED else 0.5)


def one_row_too_large(sound, kernel, *arguments, **constants):
    sound(kernel, *arguments, **constants)
    if "query_gradient" in kernel.fn.__name__:
        arguments[-1][100] *= 1.15


def a_window_too_wide(sound, kernel, *arguments, **constants):
    arguments = list(arguments)
    if "partial_sums" not in kernel.fn.__name__:
        arguments[13] += 1
    sound(kernel, *arguments, **constants)


def no_distant_keys(sound, kernel, *arguments, **constants):
    if "partial_sums" not in kernel.fn.__name__:
        sound(kernel, *arguments, **constants)


@pytest.mark.parametrize("fault", [one_row_too_large, a_window_too_wide, no_distant_keys])
def test_attention_in_bfloat16_catches_a_planted_fault(device, monkeypatch, fault):
    from cpl_kernels.attention import triton_kernels

    monkeypatch.setattr(triton_kernels, "launch", partial(fault, triton_kernels.launch))
    assert attention_check_error(device) > 1


@pytest.mark.slow
def test_a_gpus_larger_inputs_can_be_run(device, monkeypatch):
    monkeypatch.setattr(self_check, "_is_timed", lambda device: True)
    assert_close(use_everything(device), use_everything(device, "torch"), 1e-4)


def test_the_first_use_may_be_in_inference_or_in_a_checkpointed_layer(device):
    with torch.inference_mode():
        assert_close(use_everything(device), use_everything(device, "torch"), 1e-4)
    forget_checks()
    x = torch.ones(1, 2, device=device, requires_grad=True)
    checkpoint(layers.swiglu, x, "triton", use_reentrant=False).backward()
    assert x.grad[0].tolist() == pytest.approx([0.927671, 0.731059])


def argument(index):
    return lambda arguments, result: arguments[index]


def returned(index=...):
    return lambda arguments, result: result[index]


def swiglu_gradient(arguments, result):
    return result if arguments[1] is not None else result[:0]


# The kernel's name, the function to spoil, and which of that function's outputs is spoiled.
FAULTS = [
    ("rows", "logprobs.triton_kernels.forward", lambda arguments, result: arguments[-1].logprobs),
    ("rows", "logprobs.triton_kernels.backward", argument(-1)),
    ("rows", "logprobs.triton_kernels.forward_backward", argument(0)),
    ("pairs", "preference.triton_kernels.forward", returned(0)),
    ("pairs", "preference.triton_kernels.backward", returned()),
    ("attention", "attention.triton_kernels.forward", lambda arguments, result: arguments[-2][-1]),
    *(("attention", "attention.triton_kernels.backward", argument(index)) for index in (-3, -2, -1)),
    ("norm", "layers.triton_kernels.launch", argument(7)),  # the normed rows, then their gradient
    ("rope", "layers.triton_kernels.launch", argument(9)),
    ("swiglu", "layers.triton_kernels.run_swiglu", swiglu_gradient),
    ("mlp", "layers.triton_kernels.run_swiglu", swiglu_gradient),
    ("lora", "layers.lora.mm_float32", returned()),
    ("nf4", "nf4.triton_kernels.dequantize", returned()),
    ("decode", "decode.triton_kernels.decode_attention", returned(-1)),
    ("sampler", "decode.triton_kernels.block_weights", returned(1)),
    ("sampler", "decode.triton_kernels.byte_weights", returned()),
]


@pytest.mark.parametrize(("kernel", "function", "output"), FAULTS)
def test_a_kernel_that_is_slightly_off_is_refused_by_name_and_replaced_under_auto(
    device, monkeypatch, kernel, function, output
):
    sound = resolve_name(f"cpl_kernels.{function}")

    def broken(*arguments, **options):
        result = sound(*arguments, **options)
        output(arguments, result).mul_(1.02 if kernel in ("lora", "mlp") else 1.001)
        return result

    monkeypatch.setattr(f"cpl_kernels.{function}", broken)
    by_name, auto, in_torch = (kernel_calls(device, backend)[kernel] for backend in ("triton", "auto", "torch"))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r'failed its self-check .* Pass backend="torch"'):
            by_name()
    with pytest.warns(UserWarning, match=f'slower backend="torch" for the {kernel} kernel: .* failed its self-check'):
        auto()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_close([auto()], [in_torch()], 1e-4)


@pytest.mark.parametrize(
    ("kernel", "variant", "wrong"),
    [
        (layers.NORM, (48, True, True, "offset"), {"STYLE": "plain"}),
        (layers.NORM, (48, False, False, "centred"), {"STYLE": "plain"}),
        (layers.ROPE, (4, 16, 1, "offset", True, True), {"STYLE": "plain"}),
        (layers.ROPE, (4, 16, 1, "norm_last", True, True), {"STYLE": "plain"}),
        (layers.ROPE, (4, 16, 1, "interleaved", False, False), {"STYLE": "plain"}),
        (layers.SWIGLU, (64, "gelu_pytorch_tanh"), {"ACTIVATION": "silu"}),
        (decode.DECODE, (2, 16, 1, True, False), -2),
        (decode.DECODE, (2, 16, 1, False, True), -1),
        (decode.SAMPLER, (True,), -1),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_each_style_of_the_sound_kernels_passes_and_no_other_in_its_place(device, monkeypatch, kernel, variant, wrong):
    """`wrong` is other constants, or the index of an argument to leave out."""
    triton_kernels = kernel.choose("triton", torch.device(device), torch.bfloat16, *variant)
    sound = triton_kernels.launch

    def broken(*arguments, **constants):
        if isinstance(wrong, dict):
            return sound(*arguments, **constants | wrong)
        return sound(*arguments[:wrong], None, *arguments[wrong:][1:], **constants)

    monkeypatch.setattr(triton_kernels, "launch", broken)
    with pytest.raises(RuntimeError, match="failed its self-check"):
        kernel.choose("triton", torch.device(device), torch.float32, *variant)


def test_a_kernel_that_cannot_be_built_is_replaced_under_auto_and_the_others_are_not(device, monkeypatch):
    def refuse(*_, **__):
        raise OSError("no compiler")

    monkeypatch.setattr("cpl_kernels.attention.triton_kernels.launch", refuse)
    with pytest.warns(UserWarning, match="for the attention kernel: no compiler") as caught:
        assert_close(use_everything(device, "auto"), use_everything(device, "torch"), 1e-4)
    assert sum("slower backend" in str(warning.message) for warning in caught) == 1
