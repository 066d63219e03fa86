"""Inputs and comparisons for the kernel tests."""

from itertools import accumulate

import torch

# Of the expected values' RMS: a few roundings to the dtype. The worst element may be eight times further out.
RMS_TOLERANCE = {torch.float32: 5e-6, torch.float16: 1.2e-3, torch.bfloat16: 8e-3}


def assert_matches(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = RMS_TOLERANCE[expected.dtype]
    finite = expected.isfinite()
    assert torch.equal(actual[~finite], expected[~finite])
    actual, expected = actual[finite].double(), expected[finite].double()
    error, size = actual - expected, expected.square().mean().sqrt()
    assert error.square().mean().sqrt() <= tolerance * size
    assert (error.abs() <= 8 * tolerance * expected.abs().clamp(min=size)).all()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def starts(lengths):
    return ints([0, *accumulate(lengths)])


def view_of_wider(*shape, dtype):
    """Random values whose rows have NaN between them."""
    wider = torch.full((*shape[:-1], shape[-1] + 16), torch.nan, dtype=dtype)
    return wider[..., : shape[-1]].normal_()


def rotary_table(positions, width):
    angles = torch.rand(positions, width // 2) * 6.28
    return torch.stack((angles.cos(), angles.sin()), dim=1)


def paged_cache(lengths, kv_heads, page_size, width, dtype):
    """A cache in shuffled pages with NaN in every unused slot, and a table whose unused entries are far out."""
    counts = [-(-length // page_size) for length in lengths]
    cache = torch.full((sum(counts) + 2, kv_heads, page_size, width), torch.nan, dtype=dtype)
    table = torch.full((len(lengths), max(counts) + 1), 2**20, dtype=torch.int32)
    free = torch.randperm(len(cache)).tolist()
    for request, length in enumerate(lengths):
        for index in range(counts[request]):
            table[request, index] = page = free.pop()
            cache[page, :, : length - index * page_size].normal_()
    return cache, table
