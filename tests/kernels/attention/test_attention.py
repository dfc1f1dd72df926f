"""Tree attention, against plain causal attention on each sequence alone, in float64."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from cpl_kernels import pack_sequences, tree_attention
from cpl_kernels.attention import reference
from tests.kernels.helpers import Where, assert_close, assert_identical, branching_sequences, error, misaligned, run


def one_by_one(q, k, v, tree, scale=None, window=None, softcap=None):
    out = torch.zeros_like(q)
    for path in filter(len, tree.paths):
        queries, keys, values = (
            x[path].repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v)
        )
        scores = queries @ keys.mT * (scale or q.shape[2] ** -0.5)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        back = torch.arange(len(path), device=q.device)[:, None] - torch.arange(len(path), device=q.device)
        weights = scores.masked_fill((back < 0) | (back >= (window or len(path))), -torch.inf).softmax(2)
        out[path] = (weights @ values).transpose(0, 1)
    return out


def case(where, sequences, heads=4, kv_heads=2, size=16, dtype=torch.float32):
    tree = pack_sequences(sequences, where.device)
    counts = heads, kv_heads, kv_heads, heads
    *inputs, grad_output = (
        where.randn(len(tree.tokens), n, size, seed=seed, dtype=dtype) for seed, n in enumerate(counts)
    )
    return tree, inputs, grad_output


def ours_and_exact(where, tree, inputs, grad_output, **options):
    ours = run(partial(tree_attention, tree=tree, backend=where.backend, **options), inputs, grad_output)
    return ours, run(partial(one_by_one, tree=tree, **options), inputs, grad_output, torch.float64)


@settings(max_examples=10)
@given(
    count=st.integers(1, 6),
    longest=st.sampled_from([3, 40]),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    window=st.none() | st.integers(2, 40),
    softcap=st.sampled_from([None, 1.5]),
    scale=st.sampled_from([None, 0.7]),
    seed=st.integers(0, 1000),
)
def test_any_tree_equals_its_sequences_alone(where, count, longest, heads, seed, window, softcap, scale):
    sequences = [[0, 1], *branching_sequences(count, longest, seed)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "_CPU_TILE_ROWS", 16)
        inputs = case(where, sequences, *heads)
        assert_close(*ours_and_exact(where, *inputs, window=window, softcap=softcap, scale=scale))


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        *((torch.float32, size) for size in (1, 80)),
        *((torch.bfloat16, size) for size in (24, 128, 256)),
        *((torch.float16, size) for size in (1, 64)),
    ],
)
def test_error_is_within_twice_that_of_eager_pytorch(where, dtype, size):
    tree, inputs, grad_output = case(
        where, branching_sequences(4, 50, seed=1), heads=2, kv_heads=1, size=size, dtype=dtype
    )
    ours, exact = ours_and_exact(where, tree, inputs, grad_output)
    eager = run(partial(one_by_one, tree=tree), inputs, grad_output)
    stores = 2 * where.rounding(dtype) / torch.finfo(dtype).eps
    for got, plain, wanted in zip(ours, eager, exact, strict=True):
        assert got.dtype == dtype and error(got, wanted) <= 2 * stores * error(plain, wanted) + 3e-7


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("size", [16, 160])
def test_every_tile_size_is_right(triton_device, monkeypatch, dtype, size):
    from cpl_kernels._common import tuning
    from cpl_kernels.attention import triton_kernels

    where, choices = Where("triton", triton_device), triton_kernels.tile_choices
    inputs = case(where, branching_sequences(5, 45, seed=3), heads=3, kv_heads=1, size=size, dtype=dtype)
    for number in range(1, len(choices(triton_kernels.attention_kernel, 256 if size > 128 else 16, dtype))):
        monkeypatch.setattr(tuning, "_chosen", {})
        monkeypatch.setattr(triton_kernels, "tile_choices", lambda *key, number=number: [choices(*key)[number]])
        assert_close(*ours_and_exact(where, *inputs, window=50), max(1e-5, 2 * torch.finfo(dtype).eps))


@pytest.mark.parametrize(("stem", "window", "seed"), [(70, None, 0), (9, 30, 5)])
def test_keys_that_many_spans_see(where, stem, window, seed):
    """Two stems, so that a span's distant keys change from span to span."""
    sequences = [[side] * stem + branch for side in (0, 1) for branch in branching_sequences(9, 30, seed + side)]
    assert_close(*ours_and_exact(where, *case(where, sequences, 1, 1), window=window))


def test_a_window_of_one_copies_the_values_and_a_huge_one_changes_nothing(where):
    tree, (q, k, v), _ = case(where, branching_sequences(3, 30, seed=0))
    attend = partial(tree_attention, q, k, v, tree, backend=where.backend)
    assert_close([attend(window=1), attend(window=2**40)], [v.repeat_interleave(2, 1), attend()])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy
@pytest.mark.parametrize("softcap", [None, 50.0, 1e6])
def test_scores_of_thousands_stay_finite_and_right(where, softcap):
    tree, (q, k, v), grad_output = case(where, branching_sequences(3, 30, seed=0))
    ours, exact = ours_and_exact(where, tree, [30 * q, 30 * k, v], grad_output, softcap=softcap)
    assert_close(ours, exact, 5e-3)


def test_a_cap_far_above_the_scores_costs_no_precision(where):
    assert_close(*ours_and_exact(where, *case(where, branching_sequences(2, 20, seed=0)), softcap=1e5))


def test_slices_transposes_and_the_stride_0_gradient_of_a_sum(where):
    tree = pack_sequences(branching_sequences(3, 30, seed=0), where.device)
    inputs = [where.randn(len(tree.tokens), 6, 16), where.randn(2, len(tree.tokens), 16, seed=1)]

    def sliced(attend):
        return lambda qv, k: attend(qv[:, :4], k.transpose(0, 1), qv[:, 4:], tree).sum()

    ours = run(sliced(partial(tree_attention, backend=where.backend)), inputs, where.tensor(1.0))
    assert_close(ours, run(sliced(one_by_one), inputs, where.tensor(1.0), torch.float64))


def test_inputs_at_odd_addresses_give_the_same_bits(where):
    tree, inputs, grad_output = case(where, branching_sequences(3, 30, seed=0))
    attend = partial(tree_attention, tree=tree, backend=where.backend)
    assert_identical(run(attend, map(misaligned, inputs), misaligned(grad_output)), run(attend, inputs, grad_output))


def test_inputs_are_untouched_and_backward_runs_twice_to_the_same_bits(where):
    tree, inputs, grad_output = case(where, [[0, 0, *branch] for branch in branching_sequences(12, 30, seed=0)])
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    out = tree_attention(*leaves, tree, backend=where.backend)
    assert_identical(*(torch.autograd.grad(out, leaves, grad_output, retain_graph=True) for _ in range(2)))
    assert_identical([leaf.detach() for leaf in leaves], inputs)


@pytest.mark.parametrize("sequences", [[], [[]], [[7]]], ids=str)
def test_no_rows_and_one_row(where, sequences):
    tree, inputs, grad_output = case(where, sequences, heads=2)
    out, *gradients = run(partial(tree_attention, tree=tree, backend=where.backend), inputs, grad_output)
    torch.testing.assert_close([out, *gradients], [inputs[2], 0 * out, 0 * out, grad_output])


def test_autocast_equals_casting_the_inputs(where):
    tree, (q, k, v), grad_output = case(where, branching_sequences(2, 20, seed=0))
    inputs, attend = [q, k, v.bfloat16()], partial(tree_attention, tree=tree, backend=where.backend)
    with torch.autocast(where.device, torch.bfloat16):
        ours = run(attend, inputs, grad_output)
    assert_identical([x.float() for x in ours], [x.float() for x in run(attend, inputs, grad_output, torch.bfloat16)])


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
def test_inside_a_compiled_or_checkpointed_model(where, wrapper):
    def attend(q, k, v, tree):
        return tree_attention(q * 2, k, v, tree, window=9, backend=where.backend)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    wrapped = compiled if wrapper == "compile" else partial(checkpoint, attend, use_reentrant=False)
    for count in (2, 3):
        tree, inputs, grad_output = case(where, branching_sequences(count, 20, seed=count))
        with torch.compiler.set_stance("fail_on_recompile" if count == 3 else "default"):
            ours = run(partial(wrapped, tree=tree), inputs, grad_output)
        assert_identical(ours, run(partial(attend, tree=tree), inputs, grad_output))


def test_the_references_work_grows_linearly_with_the_prompts_in_a_tree():
    from torch.profiler import profile

    def flops(prompts):
        sequences = [[1] * 10 + [number] * 100 + [side] * 40 for number in range(prompts) for side in (-1, -2)]
        tree = pack_sequences(sequences)
        q = torch.zeros(len(tree.tokens), 1, 4)
        with profile(with_flops=True) as recorded:
            tree_attention(q, q, q, tree, softcap=9.0)
        return sum(event.flops for event in recorded.events() if event.name == "aten::bmm")

    assert 9 * flops(4) < flops(40) < 12 * flops(4)


@pytest.mark.parametrize(
    ("change", "exception", "message"),
    [
        ({"q": torch.zeros(1, 3, 4, 8)}, ValueError, r"shapes \[N, heads, D\] and \[N, kv_heads, D\]"),
        ({"q": torch.zeros(3, 4, 6)}, ValueError, r"not \[3, 4, 6\] and \[3, 2, 8\]"),
        ({"q": torch.zeros(3, 3, 8)}, ValueError, "3 heads must be a multiple of k's 2"),
        ({"v": torch.zeros(3, 2, 4)}, ValueError, r"v must have shape \[3, 2, 8\]"),
        ({"k": torch.zeros(3, 2, 8).half()}, TypeError, "k must be torch.float32"),
        (dict.fromkeys("qkv", torch.zeros(3, 1, 257)), ValueError, "at most 256"),
        ({"tree": [[1, 2, 3]]}, TypeError, "tree must come from pack_sequences"),
        ({"tree": pack_sequences([[1, 2]])}, ValueError, r"tree must have shape \[3\]"),
        ({"tree": pack_sequences([[1, 2, 3]], "meta")}, ValueError, "tree must be on cpu"),
        ({"window": 0}, ValueError, "window must be positive"),
        ({"window": 2.5}, TypeError, "window must be a whole number"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
        ({"scale": float("nan")}, ValueError, "scale must be positive and finite"),
        ({"backend": "flash"}, ValueError, "backend must be"),
    ],
)
def test_wrong_arguments(change, exception, message):
    valid = {"q": torch.zeros(3, 4, 8), "k": torch.zeros(3, 2, 8), "v": torch.zeros(3, 2, 8)}
    with pytest.raises(exception, match=message):
        tree_attention(**valid | {"tree": pack_sequences([[1, 2], [1, 3]])} | change)
