import pytest
import torch

from kimi_kernels import reference
from tests.kernels.support import assert_matches, ints, rotary_table, view_of_wider

POSITIONS = [0, 49, 7, 7, 20]
SLOTS = [0, 47, -1, 16, 15]


def assert_same_cache(actual, expected):
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_matches(actual[~expected.isnan()], expected[~expected.isnan()])


def test_the_twin_turns_adjacent_columns_as_complex_numbers():
    x, table = torch.randn(4, 3, 8), rotary_table(4, 8)
    expected = torch.view_as_complex(x.view(4, 3, 4, 2)) * torch.complex(table[:, :1], table[:, 1:])
    reference.rotate_pairs(x, table)
    assert_matches(x, torch.view_as_real(expected).flatten(2))


@pytest.mark.parametrize(
    ("heads", "width", "indexed"), [(20, 64, True), (32, 72, False)], ids=["mla", "vision"]
)
def test_rotate_pairs_changes_only_its_view(ops, dtype, heads, width, indexed):
    actual = torch.randn(5, heads + 1, 128 + width, dtype=dtype)
    expected, table, positions = actual.clone(), rotary_table(50, width), ints(POSITIONS) if indexed else None
    ops.rotate_pairs(actual[:, :heads, 128:], table, positions)
    reference.rotate_pairs(expected[:, :heads, 128:], table, positions)
    assert_matches(actual, expected)


@pytest.mark.parametrize(("latent", "rope", "rank"), [(512, 64, 1536), (512, 64, 0), (80, 24, 40)])
def test_mla_rope_cache(ops, dtype, latent, rope, rank):
    query, kv = view_of_wider(5, rank + latent + rope, dtype=dtype).split([rank, latent + rope], dim=1)
    low_rank = (query, torch.randn(rank, dtype=dtype)) if rank else (None, None)
    arguments = kv, torch.randn(latent, dtype=dtype), *low_rank, 1e-2, rotary_table(50, rope), ints(POSITIONS)
    cache, expected_cache = torch.full((2, 3, 1, 16, latent + rope), torch.nan, dtype=dtype)
    rows, normed = ops.mla_rope_cache(*arguments, cache, ints(SLOTS))
    expected_rows, expected_normed = reference.mla_rope_cache(*arguments, expected_cache, ints(SLOTS))
    assert_matches(rows, expected_rows)
    assert_same_cache(cache, expected_cache)
    if rank:
        assert_matches(normed, expected_normed)
    else:
        assert normed is None


@pytest.mark.parametrize(("heads", "kv_heads", "width", "normed"), [(40, 4, 128, True), (9, 3, 80, False)])
def test_gqa_rope_cache(ops, dtype, heads, kv_heads, width, normed):
    norms = torch.randn(2, width, dtype=dtype) if normed else (None, None)
    qkv = view_of_wider(5, heads + 2 * kv_heads, width, dtype=dtype)
    arguments = qkv, *norms, 1e-2, rotary_table(50, width), ints(POSITIONS)
    cache, expected_cache = torch.full((2, 3, kv_heads, 16, 2 * width), torch.nan, dtype=dtype)
    expected = reference.gqa_rope_cache(*arguments, expected_cache, ints(SLOTS))
    assert_matches(ops.gqa_rope_cache(*arguments, cache, ints(SLOTS)), expected)
    assert_same_cache(cache, expected_cache)


@pytest.mark.parametrize(
    ("tokens", "heads", "nope", "rope", "latent"), [(18, 2, 128, 64, 512), (1, 3, 24, 12, 80)]
)
def test_mla_absorb_query(ops, dtype, tokens, heads, nope, rope, latent):
    query = view_of_wider(tokens, heads, nope + rope, dtype=dtype)
    key_up = (torch.randn(heads, 2 * nope, latent, dtype=dtype) * nope**-0.5)[:, :nope]
    arguments = query, key_up, rotary_table(50, rope), torch.randint(50, (tokens,), dtype=torch.int32)
    assert_matches(ops.mla_absorb_query(*arguments), reference.mla_absorb_query(*arguments))
