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
def _pair(words: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Nibbles PLANE and PLANE + 4 of each word as signed values, along a new last axis.

    Placed in the low mantissa bits of bf16 128 (fp16 1024), a nibble q reads as 128 + q, so two weights cost a
    shift, a logic operation and a subtraction. The offset is removed before scaling: folding the two into one
    fused step would round the constant and bias the whole group.
    """
    if DTYPE == tl.float16:
        both = ((words >> (4 * PLANE)) & 0x000F000F) | 0x64006400
        codes = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)).to(tl.float16, bitcast=True) - 1032.0
    else:
        both = ((words >> (4 * PLANE)) & 0x000F000F) | 0x43004300
        codes = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True) - 136.0
    return codes.to(DTYPE)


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
    return tl.reshape(tl.reshape(codes, (rows.shape[0], K // 32, 32)) * scale[:, :, None], (rows.shape[0], K))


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
