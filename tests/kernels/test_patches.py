import math

import pytest
import torch

from kimi_kernels import reference
from tests.kernels.support import assert_matches

MEAN, STD = (0.48, 0.45, 0.4), (0.26, 0.5, 0.27)


def test_the_twin_lays_patches_out_as_a_convolution_does():
    frame = torch.randint(256, (30, 57, 3), dtype=torch.uint8)
    padded = torch.zeros(3, 56, 84)
    padded[:, :30, :57] = frame.permute(2, 0, 1)
    expected = torch.nn.functional.unfold(padded / 127.5 - 1, 14, stride=14).T
    assert_matches(
        reference.pack_patches(frame.flatten(), [(1, 30, 57)], 14, 2, [0.5] * 3, [0.5] * 3, torch.float32),
        expected,
    )


def test_pack_patches(ops, dtype):
    sizes = [(1, 1, 1), (3, 15, 29), (1, 56, 28), (1, 33, 5)]
    pixels = torch.randint(256, (sum(3 * math.prod(size) for size in sizes),), dtype=torch.uint8)
    arguments = pixels, sizes, 14, 2, MEAN, STD, dtype
    assert_matches(ops.pack_patches(*arguments), reference.pack_patches(*arguments))


def test_too_few_pixels_are_refused(triton_ops, device):
    pixels = torch.zeros(11, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match="12 uint8 values, not 11"):
        triton_ops.pack_patches(pixels, [(1, 2, 2)], 14, 2, MEAN, STD, torch.float32)


@pytest.mark.parametrize(
    ("grids", "merge", "width"), [([(1, 2, 2), (4, 2, 4), (3, 4, 2)], 2, 1152), ([(2, 3, 6)], 3, 20)]
)
def test_pool_patches(ops, dtype, grids, merge, width):
    x = torch.randn(sum(map(math.prod, grids)), width, dtype=dtype)
    assert_matches(ops.pool_patches(x, grids, merge), reference.pool_patches(x, grids, merge))
