"""Compare a fast kernel with its PyTorch twin, at the caller's sizes, before trusting a GPU and its compiler."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor

from . import _torch_attention, _torch_decoding, _torch_layers, _torch_pairs, _torch_rows
from ._dropout import Dropout
from ._listing import NARROW_QUERIES, WIDE_QUERIES, Listing
from ._lora import LowRank
from ._pairs import Pairs
from ._softmax import IGNORE_INDEX, Scores, Softmax
from ._styles import Activation, NormStyle, RopeStyle
from ._tree import Tree, pack_sequences
from ._visibility import Visibility

_FLOAT32_TOLERANCE = 1e-4
_TF32_TOLERANCE = 5e-3  # for PyTorch's own float32 products, which a program may allow to round to 10 bits
_EPS = 1e-6


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Free of the caller's modes. A check may run in the middle of inference, or of a checkpointed layer."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def rows(kernels: ModuleType, device: torch.device, dtype: torch.dtype, vocab: int, smooth: bool, cap: bool) -> None:
    logits = (2 * _noise(4, vocab)).to(device, dtype)
    targets = torch.tensor([0, vocab - 1, IGNORE_INDEX, vocab // 2], device=device)
    scale = 1024.0
    scales = torch.full_like(targets, scale, dtype=torch.float32)
    softmax = Softmax(temperature=0.8, smoothing=0.1 if smooth else 0.0, softcap=6.0 if cap else None)

    def run(backend: ModuleType) -> dict[str, Tensor]:
        scores, residual = Scores.empty(targets), torch.empty_like(logits)
        backend.score(logits, targets, softmax, scores)
        backend.residual(logits, targets, scores.summary, scales, softmax, 0, vocab, residual)
        return {"log-probabilities": scores.logprobs, "gradient": residual}

    # The floor allows for entries that nearly cancel against the smoothing's 0.1 / vocab.
    expected, floor = run(_torch_rows), 1e-3 + 1e-2 / vocab
    _compare(run(kernels), expected, device, floor)
    scores, residual = Scores.empty(targets), logits.clone()
    kernels.score_to_residual(residual, targets, softmax, scale, scores)
    _compare({"log-probabilities": scores.logprobs, "gradient": residual}, expected, device, floor)


def pairs(kernels: ModuleType, device: torch.device, given: tuple[bool, ...]) -> None:
    """Check with the caller's choice of optional vectors: the reference, betas, margins and weights."""
    sequences, count = 37, 150  # more than one tile of each
    logprobs, upstream = 5 * _noise(sequences).to(device), _noise(count).to(device)
    vectors = (_noise(2, sequences)[1], *_noise(4, count)[1:])
    reference, betas, margins, weights = (
        vector.to(device) if wanted else None for vector, wanted in zip(vectors, given, strict=True)
    )
    order = torch.arange(count, device=device)
    chosen, rejected = order % sequences, (order * 7 + 3) % sequences
    settings = Pairs(chosen, rejected, betas, 0.3, margins, 0.2, weights, 1.5, smoothing=0.1)

    def run(backend: ModuleType) -> dict[str, Tensor]:
        losses, slopes = backend.losses_and_slopes(logprobs, reference, settings)
        gradient = backend.sequence_gradient(upstream, slopes, chosen, rejected, sequences)
        return {"preference loss": losses, "preference gradient": gradient}

    _compare(run(kernels), run(_torch_pairs), device, floor=1e-4)


def attention(
    kernels: ModuleType, device: torch.device, dtype: torch.dtype, heads: int, size: int, kv_heads: int, *given: bool
) -> None:
    """`given` says whether there is a window, and a soft cap."""
    tree, (windowed, capped) = _typical_tree(device), given
    count, window = len(tree.tokens), max(tree.lengths) // 2
    seen = Visibility.of(tree, size**-0.5, window if windowed else None, 2.0 if capped else None)
    shapes = [(count, number, size) for number in (heads, kv_heads, kv_heads, heads)]
    inputs = _noises(shapes, device, dtype)

    def run(backend: ModuleType, q: Tensor, k: Tensor, v: Tensor, upstream: Tensor) -> list[Tensor]:
        out, *gradients = map(torch.empty_like, (q, q, k, v))
        log_sums = q.new_empty(q.shape[:2], dtype=torch.float32)
        backend.attend(q, k, v, seen, out, log_sums)
        backend.differentiate(q, k, v, seen, out, log_sums, upstream, *gradients)
        return [out, *gradients]

    _compare_rows("attention", run(kernels, *inputs), run(_torch_attention, *(x.double() for x in inputs)), dtype)


def norm(
    kernels: ModuleType, device: torch.device, dtype: torch.dtype, size: int, adds: bool, trains: bool, style: NormStyle
) -> None:
    def run(backend: ModuleType, x: Tensor, update: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return backend.add_norm(x, update if adds else None, weight, _EPS, style)

    shapes = [(_typical_rows(device), size)] * 2 + [(size,)]
    x, *others = _noises(shapes, device, dtype)
    _compare_with_gradients("norm", kernels, run, [x + 1, *others], [True, adds, trains])  # so that a mean shows


def rope(
    kernels: ModuleType,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    size: int,
    kv_heads: int,
    style: RopeStyle,
    *norms: bool,
) -> None:
    """`heads` counts all three kinds. `norms` says whether there are any, and whether they are trained."""
    count, (normed, trains) = _typical_rows(device), norms

    def run(backend: ModuleType, qkv: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        return backend.rotate(qkv, cos, sin, kv_heads, *(weights if normed else (None, None)), _EPS, style)

    shapes = [(count, heads, size), *[(count, 1, size // 2)] * 2, (size,), (size,)]
    qkv, cos, sin, *weights = _noises(shapes, device, dtype)
    inputs = [qkv, *_torch_layers.spread_waves(cos[:, 0], sin[:, 0], style), *weights]
    _compare_with_gradients("rotation", kernels, run, inputs, [True, False, False, trains, trains])


def swiglu(kernels: ModuleType, device: torch.device, dtype: torch.dtype, size: int, activation: Activation) -> None:
    inputs = _noises([(_typical_rows(device), size)], device, dtype)
    _compare_with_gradients("SwiGLU", kernels, lambda backend, x: [backend.swiglu(x, activation)], inputs, [True])


def lora(kernels: ModuleType, device: torch.device, dtype: torch.dtype) -> None:
    """The products are PyTorch's own, so one small size stands for all."""
    placement = torch.eye(2, device=device).repeat_interleave(48, 0)[:, :, None] / 8

    def run(backend: ModuleType, x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Sequence[Tensor]:
        dropouts = None, Dropout(0.25, torch.tensor(0, device="cpu"))
        return [backend.lora_linear(x, weight, None, LowRank(a, b, placement, None, own)) for own in dropouts]

    x, weight, a, b = _noises([(37, 64), (96, 64), (32, 64), (96, 16)], device, dtype)
    inputs = [x, weight, a.float(), b.float()]
    _compare_with_gradients("LoRA product", kernels, run, inputs, [True, False, True, True], _TF32_TOLERANCE)


def decode(
    kernels: ModuleType, device: torch.device, dtype: torch.dtype, heads: int, size: int, kv_heads: int, *given: bool
) -> None:
    """Once for each size of tile. `given` is as for `attention`."""
    windowed, capped = given
    # The long window starts among a prompt's rows, and the short one among its lanes'.
    windows = ((200, 2) if _is_timed(device) else (20, 1)) if windowed else (None,)
    for most_lanes in (max(1, NARROW_QUERIES * kv_heads // heads), WIDE_QUERIES * kv_heads // heads + 1):
        listing = _typical_listing(device, most_lanes)
        shapes = [(len(listing.positions), heads, size), (len(listing.rows), 2, kv_heads, size)]
        q, cache = _noises(shapes, device, dtype)
        for window in windows:
            options = listing, 0.8 * size**-0.5, window, 2.0 if capped else None
            exact = _torch_decoding.attend(q.double(), cache, *options)
            _compare_rows("decode attention", [kernels.attend(q, cache, *options)], [exact], dtype)


def sampler(kernels: ModuleType, device: torch.device, dtype: torch.dtype, capped: bool) -> None:
    rows, vocab, width = (63, 151_669, 389) if _is_timed(device) else (3, 500, 150)
    (logits,) = _noises([(rows, vocab)], device, dtype)
    logits[0, :width] = -torch.inf
    actual, expected = (
        own.block_weights(logits, width, 0.7, 3.0 if capped else None) for own in (kernels, _torch_decoding)
    )
    _compare({"blocks' weights": torch.stack(actual)}, {"blocks' weights": torch.stack(expected)}, device, floor=0)


def _is_timed(device: torch.device) -> bool:
    """A GPU also times its tile sizes on a check's input, so there it is as large as a step's."""
    return device.type == "cuda"


def _typical_rows(device: torch.device) -> int:
    """Never a whole number of tiles."""
    return 2001 if _is_timed(device) else 21


def _typical_tree(device: torch.device) -> Tree:
    """Prompts with a common opening and two answers each, of about `_typical_rows`."""
    prompts, answer = ((45, 290, 50, 180, 40, 300, 55, 270), 47) if _is_timed(device) else ((3, 8), 2)
    sequences = [[0] * 3 + [prompt] * prompt + [side] * answer for prompt in prompts for side in (1, 2)]
    return pack_sequences(sequences, device)


def _typical_listing(device: torch.device, most_lanes: int) -> Listing:
    """Short and long prompts in turn, with the cache's rows in reverse."""
    prompts = (
        [(45, 1, 30), (290, most_lanes, 11)] * 40 if _is_timed(device) else [(0, 1, 2), (33, min(most_lanes, 3), 2)]
    )
    queries, start = [], 0
    for shared, lanes, tokens in prompts:
        queries += [(start, shared, lane, lanes, shared + tokens - 1) for lane in range(lanes)]
        start += shared + lanes * tokens
    columns = (torch.tensor(column, device=device) for column in zip(*queries, strict=True))
    return Listing._make([torch.arange(start, device=device).flip(0), *columns, most_lanes])


def _noise(*shape: int) -> Tensor:
    return _noises([shape], torch.device("cpu"), torch.float32)[0]


def _noises(shapes: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype, seed: int = 0) -> list[Tensor]:
    """Random numbers that leave the caller's random state alone."""
    generator = torch.Generator(device).manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device=device).to(dtype) for shape in shapes]


def _compare_with_gradients(
    name: str,
    kernels: ModuleType,
    function: Callable[..., Sequence[Tensor]],
    inputs: list[Tensor],
    trained: list[bool],
    least: float = _FLOAT32_TOLERANCE,
) -> None:
    def run(backend: ModuleType, tensors: list[Tensor]) -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_(wanted) for tensor, wanted in zip(tensors, trained, strict=True)]
        outputs = function(backend, *leaves)
        upstream = _noises([output.shape for output in outputs], inputs[0].device, inputs[0].dtype, seed=1)
        gradients = torch.autograd.grad(outputs, [leaf for leaf in leaves if leaf.requires_grad], upstream)
        return [*(output.detach() for output in outputs), *gradients]

    _compare_rows(name, run(kernels, inputs), run(_torch_layers, [x.double() for x in inputs]), inputs[0].dtype, least)


def _compare_rows(
    name: str, actual: list[Tensor], exact: list[Tensor], dtype: torch.dtype, least: float = _FLOAT32_TOLERANCE
) -> None:
    """Vector by vector, so that one wrong tile shows. A vector that nearly cancels may be off as much as most."""
    for got, wanted in zip(actual, exact, strict=True):
        size, widening = wanted.norm(dim=-1), max(1, 8 / wanted.shape[-1] ** 0.5)  # few errors do not average out
        allowed = max(least, widening * 4 * torch.finfo(dtype).eps) * (size + size.mean().clamp_min(1e-2))
        if not ((got - wanted).norm(dim=-1) <= allowed).all():
            raise _disagreement(name, got.device, dtype)


def _compare(actual: dict[str, Tensor], expected: dict[str, Tensor], device: torch.device, floor: float) -> None:
    for name, wanted in expected.items():
        tolerance = max(_FLOAT32_TOLERANCE, 2 * torch.finfo(wanted.dtype).eps)
        if not torch.allclose(actual[name].float(), wanted.float(), rtol=tolerance, atol=floor):
            raise _disagreement(name, device, wanted.dtype)


def _disagreement(name: str, device: torch.device, dtype: torch.dtype) -> RuntimeError:
    return RuntimeError(
        f"cpl_kernels failed its self-check on {device}: Triton and PyTorch disagree on the {name} "
        f'in {dtype}. Pass backend="torch", and please report your GPU and Triton version.'
    )
