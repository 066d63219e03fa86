import numpy as np
import PIL
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kimi_kernels import reference

needs_pillow_13 = pytest.mark.skipif(
    int(PIL.__version__.split(".")[0]) < 13, reason="earlier versions order the passes otherwise"
)


def noise(*shape):
    """Half of it is pure black or white, so that sums overshoot at both ends."""
    return np.random.default_rng(0).integers(-128, 384, (*shape, 3)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2, 13, 17), (7, 9)),
        ((1, 30, 5), (7, 3)),  # the height goes first
        ((1, 3, 90), (2, 3)),  # 90 taps
        ((1, 4, 1400), (2, 1400)),  # a row longer than a tile, and one pass
        ((1, 131, 6), (131, 4)),
        ((1, 3, 2), (5, 4)),
        ((1, 9, 7), (1, 1)),
        ((1, 1, 1), (1, 1)),
    ],
    ids=str,
)
def test_resize_equals_its_twin(ops, device, shape, size):
    frames = torch.from_numpy(noise(*shape)).to(device)
    assert torch.equal(ops.resize(frames, *size), reference.resize(frames, *size))


@needs_pillow_13
@given(st.lists(st.integers(1, 90), min_size=4, max_size=4))
def test_the_twin_is_one_call_of_pillow(sides):
    rows, columns, height, width = sides
    frames = noise(1, rows, columns)
    expected = Image.fromarray(frames[0]).resize((width, height), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(reference.resize(torch.from_numpy(frames), height, width)[0], expected)


@pytest.mark.parametrize(
    ("source", "target"), [(4032, 2069), (3024, 1551), (3000, 1794), (10000, 7168), (16320, 2070), (100, 71)]
)
def test_the_weights_are_pillows_at_real_sizes(triton_ops, source, target):
    from kimi_kernels.ops.resize import FRACTION_BITS, _weight_table

    rows = noise(source, 64)
    table = _weight_table(source, target)
    sums = np.stack([np.tensordot(w[:count], rows[first : first + count], 1) for first, count, *w in table])
    levels = (sums + (1 << FRACTION_BITS - 1) >> FRACTION_BITS).clip(0, 255)
    np.testing.assert_array_equal(
        levels, Image.fromarray(rows).resize((64, target), Image.Resampling.BICUBIC)
    )


@pytest.mark.slow
def test_a_phone_photo(triton_ops, device):
    frames = torch.from_numpy(noise(1, 3024, 4032)).to(device)
    assert torch.equal(triton_ops.resize(frames, 1551, 2069), reference.resize(frames, 1551, 2069))


def test_only_bytes_are_resized(triton_ops, device):
    with pytest.raises(ValueError, match="cannot become uint8"):
        triton_ops.resize(torch.zeros(1, 2, 2, 3, device=device), 1, 1)
