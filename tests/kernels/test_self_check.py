"""The check that each fast kernel runs at its first use, and what follows a failure."""

import importlib
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from cpl_kernels import (
    _backends,
    gather_logprobs,
    layers,
    linear_logprobs,
    pack_sequences,
    preference_loss,
    tree_attention,
)
from tests.kernels.reference import FLOATS, assert_close, forget_checks


@pytest.fixture
def device(triton_device, monkeypatch):
    monkeypatch.setattr(_backends, "_has_triton_by_default", lambda device: True)
    forget_checks()
    yield triton_device
    forget_checks()


def use_everything(device, backend="triton", vocab=37, dtype=torch.float32, smoothing=0.0, softcap=None):
    x = torch.linspace(-1, 1, 64, device=device).view(2, 32).to(dtype)
    gain, wide = x[0], x.float().repeat(16, 1)
    x = layers.lora_linear(x, wide.to(dtype), None, layers.LowRank(wide, wide, wide[:, :1, None]), backend)
    x = layers.swiglu(torch.cat(layers.add_norm(x, x, gain, 1e-6, backend)[::-1] * 2, 1) / 9, backend)
    rotation = layers.rotation(wide[:2, :8], dtype)
    q, k, v = layers.rotate(x.view(2, 4, 16), *rotation, 1, gain[:16], gain[16:], 1e-6, backend)
    attended = tree_attention(q, k, v, pack_sequences([[1, 2]], device), softcap=softcap, backend=backend)
    listing = layers.Listing(*torch.tensor([[0], [0], [0], [0], [1], [0]], device=device), most_lanes=1)
    decoded = layers.decode_attention(q[:1], torch.stack([k, v], 1), listing, backend)
    weights = torch.stack(layers.block_weights(x, 7, 0.5, backend))
    weight, targets = torch.ones(vocab, 1, dtype=dtype, device=device), torch.zeros(1, dtype=torch.long, device=device)
    options = {"label_smoothing": smoothing, "backend": backend}
    tokens = linear_logprobs(weight[:1], weight, targets, softcap=softcap, **options)
    tokens = tokens + gather_logprobs(weight.T, targets, **options)
    return attended, decoded, weights, tokens, preference_loss(tokens, targets, targets, **options)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("vocab", "smoothing", "softcap"), [(1, 0.0, None), (37, 0.1, 30.0), (8193, 0.1, None)])
def test_sound_kernels_pass_once_and_leave_the_random_state_alone(device, dtype, vocab, smoothing, softcap):
    state = torch.get_rng_state()
    for _ in range(2):
        *_, loss = use_everything(device, vocab=vocab, dtype=dtype, smoothing=smoothing, softcap=softcap)
        assert loss.item() == pytest.approx(0.693147)
    assert _backends._checked.cache_info().misses == len(_backends._KERNELS) + bool(softcap)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS)
def test_there_is_no_false_alarm_on_a_gpus_larger_input(device, monkeypatch, dtype):
    monkeypatch.setattr("cpl_kernels._self_check._is_timed", lambda device: True)
    monkeypatch.setattr(
        "cpl_kernels._triton_attention._INTERPRETER_TILES", [{"QUERIES": 512, "KEYS": 256}] * (device == "cpu")
    )
    for size in (1, 128):
        x = torch.ones(1, 2, size, dtype=dtype, device=device)
        assert torch.equal(tree_attention(x, x[:, :1], x[:, :1], pack_sequences([[0]], device), backend="triton"), x)


def test_the_first_use_may_be_in_inference_or_in_a_checkpointed_layer(device):
    with torch.inference_mode():
        assert_close(use_everything(device), use_everything(device, "torch"), 1e-4)
    forget_checks()
    x = torch.ones(1, 2, device=device, requires_grad=True)
    checkpoint(layers.swiglu, x, "triton", use_reentrant=False).backward()
    assert x.grad[0].tolist() == pytest.approx([0.927671, 0.731059])


def argument(place):
    return lambda arguments, result: arguments[place]


FAULTS = [
    ("_triton_rows", "score", lambda arguments, result: arguments[-1].logprobs),
    ("_triton_rows", "residual", argument(-1)),
    ("_triton_rows", "score_to_residual", argument(0)),
    ("_triton_pairs", "losses_and_slopes", lambda arguments, result: result[0]),
    ("_triton_pairs", "sequence_gradient", lambda arguments, result: result),
    ("_triton_attention", "attend", lambda arguments, result: arguments[-2][-1]),
    *(("_triton_attention", "differentiate", argument(place)) for place in (-3, -2, -1)),
    ("_triton_norm", "launch", argument(7)),  # the normed rows, then their gradient
    ("_triton_rope", "launch", argument(9)),
    ("_triton_swiglu", "_run", lambda arguments, result: result if arguments[1] is not None else result[:0]),
    ("_lora", "float32_product", lambda arguments, result: result),
    ("_triton_decode", "attend", lambda arguments, result: result[-1]),
    ("_triton_sampler", "block_weights", lambda arguments, result: result[1]),
]


@pytest.mark.parametrize(("module", "name", "output"), FAULTS)
def test_a_kernel_that_is_slightly_off_is_refused_by_name_and_replaced_under_auto(
    device, monkeypatch, module, name, output
):
    kernels = importlib.import_module(f"cpl_kernels.{module}")
    sound = getattr(kernels, name)

    def broken(*arguments, **options):
        result = sound(*arguments, **options)
        output(arguments, result).mul_(1.02 if module == "_lora" else 1.001)
        return result

    monkeypatch.setattr(kernels, name, broken)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r'failed its self-check .* Pass backend="torch"'):
            use_everything(device)
    with pytest.warns(UserWarning, match=r'slower backend="torch" for the \w+ kernel: .* failed its self-check'):
        use_everything(device, "auto")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_close(use_everything(device, "auto"), use_everything(device, "torch"), 1e-4)


@pytest.mark.parametrize(
    ("kernel", "variant", "module", "wrong"),
    [
        ("norm", (48, True, True, "offset"), "norm", {"STYLE": "plain"}),
        ("norm", (48, False, False, "centred"), "norm", {"STYLE": "plain"}),
        ("rope", (4, 16, 1, "offset", True, True), "rope", {"STYLE": "plain"}),
        ("rope", (4, 16, 1, "norm_last", True, True), "rope", {"STYLE": "plain"}),
        ("rope", (4, 16, 1, "interleaved", False, False), "rope", {"STYLE": "plain"}),
        ("swiglu", (64, "gelu_pytorch_tanh"), "swiglu", {"ACTIVATION": "silu"}),
        ("decode", (2, 16, 1, True, False), "decode", -2),
        ("decode", (2, 16, 1, False, True), "decode", -1),
        ("sampler", (True,), "sampler", -1),
    ],
    ids=str,
)
def test_each_style_of_the_sound_kernels_passes_and_no_other_in_its_place(
    device, monkeypatch, kernel, variant, module, wrong
):
    """`wrong` is other constants, or the place of an argument to leave out."""
    _backends.choose(kernel, "triton", torch.device(device), torch.bfloat16, *variant)
    kernels = importlib.import_module(f"cpl_kernels._triton_{module}")
    sound = kernels.launch

    def broken(*arguments, **constants):
        if isinstance(wrong, dict):
            return sound(*arguments, **constants | wrong)
        return sound(*arguments[:wrong], None, *arguments[wrong:][1:], **constants)

    monkeypatch.setattr(kernels, "launch", broken)
    with pytest.raises(RuntimeError, match="failed its self-check"):
        _backends.choose(kernel, "triton", torch.device(device), torch.float32, *variant)


def test_a_kernel_that_cannot_be_built_is_replaced_under_auto(device, monkeypatch):
    def refuse(*_, **__):
        raise OSError("no compiler")

    monkeypatch.setattr("cpl_kernels._triton_attention.launch", refuse)
    with pytest.warns(UserWarning, match="for the attention kernel: no compiler"):
        assert_close(use_everything(device, "auto"), use_everything(device, "torch"), 1e-4)
