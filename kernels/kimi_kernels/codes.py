"""The number formats of quantised weights, in PyTorch.

A packed matrix is a run of bytes per row, in any integer dtype, with an even column in a byte's low nibble.
  int4  nibble - 8
  int8  byte - 128
  fp8   e4m3fn
  fp4   e2m1: a sign over 0, 0.5, 1, 1.5, 2, 3, 4, 6
A weight is its code's value, times the scale of its block, times the factor of its row. Either may be absent.
"""

from typing import Literal

import torch
from torch import Tensor

Code = Literal["int4", "int8", "fp8", "fp4"]
BITS = {"int4": 4, "int8": 8, "fp8": 8, "fp4": 4}
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP8_MAX = 448.0
LEAST_FP8_SCALE = 2.0**-100  # so that zeros have a scale to divide by


def split_codes(packed: Tensor, bits: int) -> Tensor:
    """One uint8 for each code along the last axis. All our devices are little-endian."""
    octets = packed.contiguous().view(torch.uint8)
    # torch_npu's shifts do not broadcast.
    return octets if bits == 8 else torch.stack((octets & 15, octets // 16), dim=-1).flatten(-2)


def join_codes(codes: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """The inverse of `split_codes`, into words of `dtype`."""
    return (codes if bits == 8 else codes[..., 0::2] + codes[..., 1::2] * 16).contiguous().view(dtype)


def dequantize(
    code: Code,
    values: Tensor,
    scales: Tensor | None,
    factors: Tensor | None,
    block: tuple[int, int],
    dtype: torch.dtype,
) -> Tensor:
    """[rows, columns] in `dtype`, rounded once.

    `scales` has one entry for each `block` of (rows, columns), and the last blocks may be partial. uint8 scales
    are e4m3. `factors` is [rows].
    """
    codes = split_codes(values, BITS[code])
    exact = dtype if factors is None and scales is not None and scales.dtype == dtype else torch.float32
    if code == "fp8":
        weights = codes.view(torch.float8_e4m3fn).to(exact)
    elif code == "fp4":
        magnitudes = torch.tensor(FP4_MAGNITUDES, dtype=exact, device=codes.device)
        weights = torch.cat((magnitudes, -magnitudes))[codes.int()]
    else:
        weights = codes.to(exact).sub_(1 << BITS[code] - 1)
    if scales is not None:
        (rows, columns), (block_rows, group) = weights.shape, block
        scales = (scales.view(torch.float8_e4m3fn) if scales.dtype == torch.uint8 else scales).to(exact)
        scales = scales if block_rows == 1 else scales.repeat_interleave(block_rows, dim=0)[:rows]
        if columns % group:
            weights *= scales.repeat_interleave(group, dim=1)[:, :columns]
        else:
            weights.unflatten(1, (-1, group)).mul_(scales[..., None])
    if factors is not None:
        weights *= factors[:, None]
    return weights.to(dtype)


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 codes, and the fp32 [..., 1] scale that puts the largest along the last axis at `FP8_MAX`."""
    x = x.float()
    scales = (x.abs().amax(-1, keepdim=True) * (1 / FP8_MAX)).clamp(min=LEAST_FP8_SCALE)
    return (x / scales).to(torch.float8_e4m3fn), scales
