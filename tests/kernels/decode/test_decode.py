"""Decode attention, against plain attention over each sequence's keys in float64."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.decode_counts import rows_read
from cpl_kernels import decode
from tests.kernels.helpers import FLOATS, Where, error
from tests.support.triton_on_a_cpu import INTERPRETED


def case(where, prompts, heads=4, kv_heads=2, size=16, dtype=torch.float32):
    """`prompts` holds (prefix length, sequences, tokens after the prefix). Each list goes on into slots of NaN."""
    total = sum(prefix + sequences * (tokens + 2) for prefix, sequences, tokens in prompts)
    slots, queries, slots_by_query, start = random.Random(0).sample(range(total), total), [], [], 0
    for prefix, sequences, tokens in prompts:
        for sequence in range(sequences):
            queries.append((start, prefix, sequence, sequences, prefix + tokens - 1))
            generated = [slots[start + prefix + step * sequences + sequence] for step in range(tokens)]
            slots_by_query.append(slots[start : start + prefix] + generated)
        start += prefix + sequences * (tokens + 2)
    cache = where.randn(total, 2, kv_heads, size, dtype=dtype)
    cache[sorted(set(slots).difference(*slots_by_query))] = torch.nan
    columns = (where.tensor(column) for column in zip(*queries, strict=True))
    table = decode.SlotTable(where.tensor(slots), *columns, max(sequences for _, sequences, _ in prompts))
    return where.randn(len(queries), heads, size, seed=1, dtype=dtype), cache, table, slots_by_query


def error_of(where, q, cache, table, slots_by_query, scale=None, window=None, softcap=None):
    assert table.newest_slots().tolist() == [keys[-1] for keys in slots_by_query]
    exact = []
    for query, keys in zip(q.double(), slots_by_query, strict=True):
        seen = keys[-window:] if window else keys
        k, v = cache[seen].double().repeat_interleave(q.shape[1] // cache.shape[2], 2).permute(1, 2, 0, 3)
        scores = query[:, None] @ k.mT * (scale or q.shape[2] ** -0.5)
        exact.append(((softcap * (scores / softcap).tanh() if softcap else scores).softmax(2) @ v)[:, 0])
    return error(decode.decode_attention(q, cache, table, where.backend, scale, window, softcap), torch.stack(exact))


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 70), st.integers(1, 5), st.integers(1, 9)), min_size=1, max_size=4))
def test_any_prompts_and_sequences(where, prompts):
    assert error_of(where, *case(where, prompts)) < 1e-6


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (7, 1, 24), (2, 2, 8), (71, 1, 16), (2, 1, 256)])
def test_any_heads_and_more_sequences_than_a_tile_holds(where, heads, kv_heads, size):
    assert error_of(where, *case(where, [(5, 23, 2), (0, 1, 1)], heads, kv_heads, size)) < 1e-6


@pytest.mark.parametrize(("window", "softcap"), [(1, None), (4, 1.5), (5, None), (30, 1.5), (None, 1.5), (999, None)])
def test_a_window_and_a_soft_cap(where, window, softcap):
    q, cache, table, slots_by_query = case(where, [(40, 3, 4), (0, 1, 9), (2, 35, 6)], heads=2, kv_heads=1)
    if window:  # slots that are too old are not even read
        cache[sorted({key for keys in slots_by_query for key in keys[:-window]})] = torch.nan
    assert error_of(where, q, cache, table, slots_by_query, 0.4, window, softcap) < 1e-6


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sequences", [2, 9])
def test_qwens_shape_in_each_type(where, dtype, sequences):
    inputs = case(where, [(130, sequences, 7), (40, 1, 30)], 8, 2, 128, dtype)
    assert error_of(where, *inputs) < max(1e-6, 2 * where.rounding(dtype))


@INTERPRETED
@pytest.mark.parametrize("sequences", [2, 20])
def test_the_counted_reads_are_the_kernels(monkeypatch, sequences):
    from triton.runtime.interpreter import interpreter_builder

    q, cache, table, _ = case(Where("triton", "cpu"), [(37, sequences, 3), (5, 1, 9)], heads=4, kv_heads=1)
    decode.decode_attention(q, cache, table, "triton")  # the self-check
    read, load = [], interpreter_builder.create_masked_load

    def counting(pointers, mask, *rest):
        inside = (pointers.data >= cache.data_ptr()) & (pointers.data < cache.data_ptr() + cache.nbytes)
        read.append(int((inside & mask.data).sum()))
        return load(pointers, mask, *rest)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", counting)
    decode.decode_attention(q, cache, table, "triton")
    live = 37 + 3 * sequences + 5 + 9
    assert sum(read) / cache[0].numel() == rows_read(table, 4) == live + 37 * (sequences > 16)
