"""Exact, memory-lean kernels for preference training. They need torch, and triton on a GPU.

Each operation has a folder, which imports `_common/` and no other. Every such folder holds:

    __init__.py        the functions to call, with their mathematics
    triton_kernels.py  the Triton kernels, which are imported when they are first needed
    reference.py       the same in PyTorch, the types that both use, and the self-check that compares the two
"""

from .attention import pack_sequences, tree_attention
from .attention.shared_prompts import share_prompts
from .logprobs import gather_logprobs, linear_logprobs
from .preference import preference_loss

__all__ = ["gather_logprobs", "linear_logprobs", "pack_sequences", "preference_loss", "share_prompts", "tree_attention"]
