"""Attention over sequences that are packed into a tree, so that a prompt which they share is computed once.

For a query row i and each key row j that it sees (`tree.py` says which, and a window keeps only the nearest):

    s = scale * q[i] . k[j],  or with a soft cap c, c * tanh(s / c)
    p = softmax of s over j,  out[i] = sum of p * v[j]

The gradients are FlashAttention's, with delta[i] = grad_output[i] . out[i]:

    grad_v[j] = sum over i of p * grad_output[i]
    grad_s    = p * (grad_output[i] . v[j] - delta[i]),  times 1 - tanh^2 under a cap
    grad_q[i] = scale * sum over j of grad_s * k[j]
    grad_k[j] = scale * sum over i of grad_s * q[i]

Two facts about a run of adjacent rows spare any N x N mask. Its rows see only each other and the ancestors of the
first, so a tile of queries reads just those keys. And the rows that see any of them are one run too, up to the
largest of their `ends`, so a tile of keys sums its gradient by itself, in a fixed order and with no atomics.
"""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._common import (
    FLOATS,
    NAMESPACE,
    keep_for_backward_only,
    matmul_dtypes,
    refuse_second_derivative,
    require_backend,
    require_positive,
    require_tensor,
)
from .._common.backends import Backend, Kernel
from . import reference
from .reference import AttentionMask
from .tree import Tree, count_rows, pack_sequences, send

__all__ = ["Tree", "count_rows", "pack_sequences", "send", "tree_attention"]

ATTENTION = Kernel("attention", reference, reference.check_attention)
MAX_HEAD_DIM = 256  # beyond it, no tile fits a GPU's registers


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tree,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Return attention [N, heads, D] in which each row of `tree` sees itself and its ancestors.

    Along each sequence's path this equals causal attention on that sequence alone.

    Args:
        q: [N, heads, D] in float32, bfloat16 or float16, with D at most 256 unless `backend` is "torch".
        k: [N, kv_heads, D]. Each key head serves `heads / kv_heads` adjacent query heads.
        v: [N, kv_heads, D]. All three have one type, unless autocast is on.
        tree: From `pack_sequences`, on the same device.
        scale: Multiplies the scores. By default 1 / sqrt(D).
        window: A row sees only the rows less than this many positions back.
        softcap: Turns a scaled score s into `softcap * tanh(s / softcap)`.
        backend: "auto" is "triton" on CUDA and "torch" elsewhere.
    """
    require_backend(backend)
    require_tensor("q", q, FLOATS)
    dtype, allowed = matmul_dtypes(q)
    require_tensor("k", k, allowed, device=q.device)
    require_tensor("v", v, allowed, k.shape, q.device)
    if q.ndim != 3 or k.ndim != 3 or q.shape[::2] != k.shape[::2] or 0 in (*q.shape[1:], k.shape[1]):
        raise ValueError(
            f"q and k must have shapes [N, heads, D] and [N, kv_heads, D], not {list(q.shape)} and {list(k.shape)}"
        )
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"q's {q.shape[1]} heads must be a multiple of k's {k.shape[1]}")
    if q.shape[2] > MAX_HEAD_DIM and backend != "torch":
        raise ValueError(f'the head size must be at most {MAX_HEAD_DIM}, not {q.shape[2]}, unless backend is "torch"')
    if not isinstance(tree, Tree):
        raise TypeError(f"tree must come from pack_sequences, not be a {type(tree).__name__}")
    require_tensor("tree", tree.tokens, (torch.int64,), q.shape[:1], q.device)
    if window is not None and not isinstance(window, int):
        raise TypeError(f"window must be a whole number, not {type(window).__name__}")
    for name, value in (("scale", scale), ("window", window), ("softcap", softcap)):
        if value is not None:
            require_positive(name, value)
    mask = AttentionMask.from_tree(
        tree,
        1 / math.sqrt(q.shape[2]) if scale is None else float(scale),
        window and min(window, 2**31 - 1),
        softcap and float(softcap),
    )
    out, _ = _forward_op(q.to(dtype), k.to(dtype), v.to(dtype), list(mask[:5]), *mask[5:], backend)
    return out


def _choose(backend: str, q: Tensor, k: Tensor, mask: AttentionMask) -> ModuleType:
    options = mask.window is not None, mask.softcap is not None
    return ATTENTION.choose(backend, q.device, q.dtype, *q.shape[1:], k.shape[1], *options)


def _empty_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Allocate the result, and `lse` for the log-sum-exp of each softmax."""
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def _empty_grads(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), k.new_empty(k.shape)


@torch.library.custom_op(f"{NAMESPACE}::tree_attention", mutates_args=())
def _forward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: list[Tensor],
    scale: float,
    window: int | None,
    softcap: float | None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    mask, outputs = AttentionMask._make([*tree, scale, window, softcap]), _empty_outputs(q)
    _choose(backend, q, k, mask).forward(q, k, v, mask, *outputs)
    return outputs


@torch.library.custom_op(f"{NAMESPACE}::tree_attention_backward", mutates_args=())
def _backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_output: Tensor,
    tree: list[Tensor],
    scale: float,
    window: int | None,
    softcap: float | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    mask, grads = AttentionMask._make([*tree, scale, window, softcap]), _empty_grads(q, k)
    _choose(backend, q, k, mask).backward(q, k, v, mask, out, lse, grad_output, *grads)
    return grads


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, tree, *ctx.options = inputs
    keep_for_backward_only(ctx, output[1])
    ctx.save_for_backward(q, k, v, *output, *tree)


def _backward(ctx: Any, grad_output: Tensor | None, _: None) -> tuple[Any, ...]:
    refuse_second_derivative()
    q, k, v, out, lse, *tree = ctx.saved_tensors
    grads = (None,) * 3 if grad_output is None else _backward_op(q, k, v, out, lse, grad_output, tree, *ctx.options)
    return *grads, [None] * len(tree), None, None, None, None


_forward_op.register_fake(_empty_outputs)
_backward_op.register_fake(_empty_grads)
_forward_op.register_autograd(_backward, setup_context=_setup)
