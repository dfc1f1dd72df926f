"""The kernels of a decode step: attention over a KV cache, and the sampler's passes over the logits.

They serve CPL's decoder and are not public: they may change, and they do not check their arguments.
"""

from torch import Tensor

from .._common.backends import Backend, Kernel
from . import reference
from .reference import SlotTable, apply_softcap, logits_from_keys

__all__ = ["SlotTable", "apply_softcap", "block_weights", "byte_weights", "decode_attention", "logits_from_keys"]

DECODE = Kernel("decode", reference, reference.check_decode_attention)
SAMPLER = Kernel("sampler", reference, reference.check_sampler)


def decode_attention(
    q: Tensor,
    cache: Tensor,
    table: SlotTable,
    backend: Backend,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Return `softmax(scale * q . k) @ v` [N, heads, D] for the newest token of each of N sequences.

    `cache` is [slots, 2, kv_heads, D]: each KV slot's key, then its value. It already holds those of the newest tokens.
    The options are those of `tree_attention`.
    """
    variant = q.dtype, *q.shape[1:], cache.shape[2], window is not None, softcap is not None
    kernels = DECODE.choose(backend, q.device, *variant)
    return kernels.decode_attention(q, cache, table, scale or q.shape[2] ** -0.5, window, softcap)


def block_weights(
    logits: Tensor, floors: Tensor, width: int, temperature: float, backend: Backend, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Cut logits [N, V] into blocks of `width`. Return each block's maximum and its sum of exp((logit - maximum) / T).

    Both are float32. Logits below their row's entry in the float32 `floors` [N, 1] count as -inf. A soft cap applies to
    the sum, but not to the returned maximum: the cap's rounding makes ties.
    """
    kernels = SAMPLER.choose(backend, logits.device, logits.dtype, softcap is not None)
    return kernels.block_weights(logits, floors, width, temperature, softcap)


def byte_weights(
    logits: Tensor, prefixes: Tensor, shift: int, temperature: float, backend: Backend, softcap: float | None = None
) -> Tensor:
    """Return a histogram [N, 256] of logits [N, V] by one byte of their `sort_keys`: one round of a radix selection.

    The byte is the one from bit `shift` up. A logit counts only if its key's higher bytes equal its row's entry in the
    int64 `prefixes` [N, 1]. It weighs exp(logit / T), under any soft cap, times a factor that its whole row shares.
    """
    kernels = SAMPLER.choose(backend, logits.device, logits.dtype, softcap is not None)
    return kernels.byte_weights(logits, prefixes, shift, temperature, softcap)
