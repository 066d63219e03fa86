import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kimi_kernels import CacheRow, plan_decode, reference
from kimi_kernels.target import TARGETS, use_target
from kimi_kernels.tracing import trace_launches
from tests.kernels.support import assert_matches, ints, paged_cache, view_of_wider


def mla_arguments(dtype, lengths, heads, queries=1, page_size=64, latent=512, rope=64, value=128):
    cache, table = paged_cache(lengths, 1, page_size, latent + rope, dtype)
    query = view_of_wider(len(lengths) * queries, heads, latent + rope, dtype=dtype)
    value_up = (torch.randn(heads, 2 * value, latent, dtype=dtype) * latent**-0.5)[:, value:]
    return query, cache, plan_decode(table, ints(lengths), page_size), 0.08, value_up


def gqa_arguments(dtype, lengths, heads, kv_heads, width, queries=1, page_size=64):
    cache, table = paged_cache(lengths, kv_heads, page_size, 2 * width, dtype)
    query = view_of_wider(len(lengths) * queries, heads, width, dtype=dtype)
    return query, cache, plan_decode(table, ints(lengths), page_size), 0.15


@pytest.mark.parametrize(
    "case",
    [
        {"lengths": [1, 64, 0, 65, 450], "heads": 8},
        {"lengths": [130], "heads": 20},
        {"lengths": [3, 129, 0], "heads": 2, "queries": 3},
        {"lengths": [47, 100], "heads": 3, "page_size": 48, "latent": 80, "rope": 24, "value": 40},
    ],
    ids=["ragged", "many heads", "several queries", "odd sizes"],
)
def test_mla_decode(ops, dtype, case):
    arguments = mla_arguments(dtype, **case)
    assert_matches(ops.mla_decode(*arguments), reference.mla_decode(*arguments))


@pytest.mark.parametrize(
    "case",
    [
        {"lengths": [200, 0, 1], "heads": 16, "kv_heads": 2, "width": 128},
        {"lengths": [17, 2, 50], "heads": 9, "kv_heads": 3, "width": 80, "queries": 2, "page_size": 16},
        {"lengths": list(range(1, 40, 2)), "heads": 2, "kv_heads": 1, "width": 64, "page_size": 16},
    ],
    ids=["ragged", "odd sizes", "many requests"],
)
def test_gqa_decode(ops, dtype, case):
    arguments = gqa_arguments(dtype, **case)
    assert_matches(ops.gqa_decode(*arguments), reference.gqa_decode(*arguments))


@pytest.mark.parametrize(
    ("is_latent", "heads", "queries", "fp8"),
    [(True, 8, 8, False), (True, 8, 5, True), (True, 64, 1, False), (False, 8, 8, False)],
)
def test_hopper_reads_the_cache_once_for_up_to_64_rows(interpreted_ops, is_latent, heads, queries, fp8):
    lengths, dtype = [70, 9], torch.bfloat16
    if is_latent:
        name, (query, cache, *rest) = "mla_decode", mla_arguments(dtype, lengths, heads, queries)
    else:
        name, (query, cache, *rest) = "gqa_decode", gqa_arguments(dtype, lengths, heads, 1, 128, queries)
    row_bytes = cache[0, 0, 0].nbytes
    if fp8:
        cache, row_bytes = CacheRow(512, 64, dtype, True).encode(cache, torch.uint8), 512 + 2 * 64 + 4
    with use_target(TARGETS["sm_90"]), trace_launches() as traces:
        out = getattr(interpreted_ops, name)(query, cache, *rest)
    assert_matches(out, getattr(reference, name)(query, cache, *rest))
    assert traces[0].loaded["cache"] == sum(lengths) * row_bytes


@given(st.lists(st.sampled_from([0, 1, 15, 16, 17, 32, 33, 100]), min_size=1, max_size=6).filter(any))
def test_runs_may_end_anywhere(triton_ops, device, lengths):
    with device:
        arguments = gqa_arguments(torch.float32, lengths, heads=1, kv_heads=1, width=16, page_size=16)
    assert_matches(triton_ops.gqa_decode(*arguments), reference.gqa_decode(*arguments))


@pytest.mark.parametrize("columns", [slice(32), slice(32, None)], ids=["key", "value"])
def test_nan_in_one_request_stays_there(ops, dtype, columns):
    query, cache, plan, scale = gqa_arguments(dtype, [20, 150, 30], heads=2, kv_heads=1, width=32)
    expected = reference.gqa_decode(query, cache, plan, scale)
    cache[plan.page_table[1, 0], 0, 5, columns] = torch.nan
    out = ops.gqa_decode(query, cache, plan, scale)
    assert out[1].isnan().all()
    assert_matches(out[::2], expected[::2])
