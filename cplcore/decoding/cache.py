"""A key-value cache with one slot for each prompt.

A slot holds its prompt once, then the tokens of all its samples (its lanes) in the order in which they came.
A mask shows each lane the prompt and its own tokens, so the prompt is stored once and read once a step.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cpl_kernels.layers import Backend, Tree
from cplcore.model.config import ModelConfig
from cplcore.model.decoder import Attend, among_ancestors
from cplcore.runtime.devices import to_device

_PROMPT, _EMPTY = -1, -2
# CUDA's memory-efficient kernel copies, in every layer, a mask whose rows are not aligned.
_KEY_ALIGNMENT = 16


def _align(keys: int) -> int:
    return -(-keys // _KEY_ALIGNMENT) * _KEY_ALIGNMENT


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """The math backend stores every score, so it is left to meta tensors. cuDNN would plan anew for every shape."""
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel(SDPBackend.MATH if q.is_meta else fused):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)


def bytes_per_position(config: ModelConfig, dtype: torch.dtype) -> int:
    return 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * dtype.itemsize


class KeyValueCache:
    def __init__(self, config: ModelConfig, slots: int, positions: int, lanes: int, like: Tensor) -> None:
        self.device, self.dtype, self.lanes = like.device, like.dtype, lanes
        shape = config.num_hidden_layers, slots, config.num_key_value_heads, _align(positions), config.head_dim
        # Zeros, because a masked position still meets a weight of 0, and 0 times NaN is NaN.
        self.keys, self.values = like.new_zeros(shape), like.new_zeros(shape)
        self.owner = torch.full((slots, _align(positions)), _EMPTY, dtype=torch.int32, device=self.device)
        self.group = config.num_attention_heads // config.num_key_value_heads
        self.lengths: list[int] = []  # of the slots in use, which are always the first

    def _store(self, layer: int, slots: Tensor, places: Tensor, k: Tensor, v: Tensor) -> None:
        self.keys[layer][slots, :, places] = k
        self.values[layer][slots, :, places] = v

    def add_prompts(self, prompts: Tree, backend: Backend) -> Attend:
        """Give each packed prompt a slot. Returns the attention for the pass that fills them."""
        first, lengths, rows = len(self.lengths), prompts.lengths, prompts.path_rows
        self.lengths += lengths
        slots = to_device(np.repeat(np.arange(first, len(self.lengths)), lengths), self.device)
        places = to_device(np.concatenate([np.arange(length) for length in lengths]), self.device)
        self.owner[first:] = _EMPTY
        self.owner[slots, places] = torch.full_like(slots, _PROMPT, dtype=torch.int32)
        among_prompts = among_ancestors(prompts, backend)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._store(layer, slots, places, k[rows], v[rows])
            return among_prompts(layer, q, k, v)

        return attend

    def add_tokens(self, slot_of_row: list[int], lane_of_row: list[int]) -> Attend:
        """Make room for one more token in each of these lanes. Returns the attention for that step."""
        place_of_row = []
        for slot in slot_of_row:
            place_of_row.append(self.lengths[slot])
            self.lengths[slot] += 1
        slots, lanes, places = to_device([slot_of_row, lane_of_row, place_of_row], self.device)
        self.owner[slots, places] = lanes.int()
        used, length = len(self.lengths), _align(max(self.lengths))
        owner = self.owner[:used, None, None, :length]
        lane_of_query = torch.arange(self.lanes * self.group, device=self.device)[:, None] // self.group
        # Additive, and built once: SDPA would convert a boolean mask in every layer.
        mask = torch.where((owner == _PROMPT) | (owner == lane_of_query), 0.0, -torch.inf).to(self.dtype)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._store(layer, slots, places, k, v)
            # All queries that read one key-value head form one sequence: no key is repeated or read twice.
            queries = q.new_zeros(used, k.shape[1], self.lanes, self.group, q.shape[2])
            queries[slots, :, lanes] = q.unflatten(1, (-1, self.group))
            keys, values = self.keys[layer, :used, :, :length], self.values[layer, :used, :, :length]
            attended = _masked_attention(queries.flatten(2, 3), keys, values, mask)
            return attended.unflatten(2, (self.lanes, self.group))[slots, :, lanes].flatten(1)

        return attend

    def release(self, slot: int) -> None:
        """Free a slot, by moving the last one in use into it."""
        length, last = self.lengths.pop(), len(self.lengths)
        if slot != last:
            self.lengths[slot] = length
            self.owner[slot] = self.owner[last]
            for store in (self.keys, self.values):
                store[:, slot, :, :length] = store[:, last, :, :length]
