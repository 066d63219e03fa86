"""One step of an expert matmul for each weight layout. `kimi_kernels.expert_weights` describes the layouts.

INT4 weights are unpacked in registers and never written back. A product is [weight rows, tokens] under SWAP:
Hopper's wgmma takes 64 left rows from registers and a right side as narrow as 16, so the unpacked weights stay
where they are and a few tokens waste little.
"""

import triton
import triton.language as tl

from kimi_kernels.ops.blocks import dot


@triton.jit
def _load(pointers: tl.tensor, live: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    if WHOLE:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask=live, other=0)
    return values


@triton.jit
def _halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Each word's two halves as floats, along a new last axis. They stay in one register."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def _pair(words: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Nibbles PLANE and PLANE + 4 of each word, less 8 and over 64, with no integer conversion.

    Both routes are exact. Scaling stays a separate step, so a weight is rounded once, as the twin rounds it.
    """
    if DTYPE == tl.bfloat16:
        # Read as bf16, a byte b is the subnormal b * 2^-133. Either of its nibbles can so be masked where it lies,
        # and two weights cost an AND and a multiply-add.
        nibbles = _halves((words >> (PLANE // 2 * 8)) & (0x000F000F << (PLANE % 2 * 4)), tl.bfloat16)
        codes = nibbles * (2.0**123 if PLANE % 2 else 2.0**127) - 0.125
    else:
        # In the low bits of fp16 16, a nibble q reads as 16 + q / 64.
        codes = (_halves(((words >> (4 * PLANE)) & 0x000F000F) | 0x4C004C00, tl.float16) - 16.125).to(DTYPE)
    return codes


@triton.jit
def _int4_gpu_tile(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, live: tl.tensor, at: tl.tensor,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, K: tl.constexpr, WHOLE: tl.constexpr,
) -> tl.tensor:
    """[rows, K] weights."""
    DTYPE: tl.constexpr = scales.dtype.element_ty
    groups = tl.arange(0, K // 32)[None, :]
    offsets = rows[:, None] + groups * ROWS  # [rows, groups]
    exists = live[:, None] & (groups < DEPTH // 32 - at // 32)
    scale = _load(scales + at // 32 * ROWS + offsets, exists, WHOLE)
    word_offsets = offsets[:, :, None] * 4 + tl.arange(0, 4)[None, None, :]
    words = _load(values + at // 32 * (ROWS * 4) + word_offsets, exists[:, :, None], WHOLE)
    even = tl.join(_pair(words, 0, DTYPE), _pair(words, 2, DTYPE))
    odd = tl.join(_pair(words, 1, DTYPE), _pair(words, 3, DTYPE))
    codes = tl.permute(tl.join(even, odd), (0, 1, 4, 5, 2, 3))  # [rows, groups, j / 2, j % 2, c, e]
    weights = tl.reshape(codes, (rows.shape[0], K // 32, 32)) * (scale * 64.0)[:, :, None]
    return tl.reshape(weights, (rows.shape[0], K))


@triton.jit
def _int4_npu_tile(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, live: tl.tensor, at: tl.tensor,
    ROWS: tl.constexpr, K: tl.constexpr, WHOLE: tl.constexpr,
) -> tl.tensor:
    """[128, rows] weights.

    Ascend runs a join, or a shift by a tensor, one element at a time. Here each word is instead masked in place
    for all four planes at once, and the plane's power of 16 is divided out exactly in fp32.
    """
    tl.static_assert(K == 128)
    planes = tl.arange(0, 4)[:, None]
    scale = _load(scales + at // 32 * ROWS + planes * ROWS + rows[None, :], live[None, :], WHOLE)
    words = _load(values + at // 4 * ROWS + tl.arange(0, 32)[:, None] * ROWS + rows[None, :], live[None, :], WHOLE)
    unit = tl.where(planes < 2, tl.where(planes < 1, 1, 16), tl.where(planes < 3, 256, 4096))[:, :, None]
    codes = (words.to(tl.int32)[None, :, :] & (unit * 15)).to(tl.float32) * (1 / unit.to(tl.float32)) - 8.0
    return tl.reshape((codes * scale.to(tl.float32)[:, None, :]).to(scale.dtype), (K, rows.shape[0]))


@triton.jit
def load_tokens(
    x: tl.tensor, offsets: tl.tensor, live: tl.tensor, at: tl.tensor, DEPTH: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """[tokens, K] activations from column `at` on, for rows at `offsets`. `live` may be None."""
    depth = tl.arange(0, K)[None, :]
    pointers = x + at + offsets[:, None] + depth
    if live is None:
        tile = _load(pointers, depth < DEPTH - at, DEPTH % K == 0)
    elif DEPTH % K == 0:
        tile = tl.load(pointers, mask=live[:, None], other=0.0)
    else:
        tile = tl.load(pointers, mask=live[:, None] & (depth < DEPTH - at), other=0.0)
    return tile


@triton.jit
def multiply(
    total: tl.tensor, x_tile: tl.tensor, values: tl.tensor, scales: tl.tensor,
    first_row: tl.tensor, row_limit: tl.tensor, at: tl.tensor,
    LAYOUT: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, N: tl.constexpr,
    WHOLE_ROWS: tl.constexpr, SWAP: tl.constexpr,
) -> tl.tensor:
    """Add x_tile times N rows of one expert's [ROWS, DEPTH] matrix, at columns `at` on, to `total`."""
    K: tl.constexpr = x_tile.shape[1]
    WHOLE: tl.constexpr = WHOLE_ROWS and DEPTH % K == 0
    rows = first_row + tl.arange(0, N)
    live = rows < row_limit
    if LAYOUT == "int4-npu":
        total = dot(x_tile, _int4_npu_tile(values, scales, rows, live, at, ROWS, K, WHOLE_ROWS), total)
    else:
        if LAYOUT == "int4-gpu":
            weights = _int4_gpu_tile(values, scales, rows, live, at, ROWS, DEPTH, K, WHOLE)
        else:
            depth = tl.arange(0, K)[None, :]
            weights = _load(values + at + rows[:, None] * DEPTH + depth, live[:, None] & (depth < DEPTH - at), WHOLE)
        if SWAP:
            total = dot(weights, tl.trans(x_tile), total)
        else:
            total = dot(x_tile, tl.trans(weights), total)
    return total
