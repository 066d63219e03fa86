"""Add-and-norm, in RMS and LayerNorm forms."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_kernels.ops.arguments import leading_strides, require_packed, require_shape
from kimi_kernels.ops.blocks import load_rows, load_run, rms_normalize, store_rows, wide
from kimi_kernels.target import Target
from kimi_kernels.tiles import TilePolicy, Tiles, ceil_div, vector_tiles


@triton.jit(do_not_specialize=["tokens"])
def norm_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, total: tl.tensor,
    tokens: tl.tensor, eps: tl.tensor,
    X_STRIDE: tl.constexpr, RESIDUAL_STRIDE: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:
    rows = tl.arange(0, M)
    for first in range(tl.program_id(0) * M, tokens, tl.num_programs(0) * M):
        live = rows < tokens - first
        values = load_rows(x + wide(first) * X_STRIDE, rows * X_STRIDE, live, WIDTH, N)
        if residual is not None:
            added = load_rows(residual + wide(first) * RESIDUAL_STRIDE, rows * RESIDUAL_STRIDE, live, WIDTH, N)
            values = (values.to(tl.float32) + added.to(tl.float32)).to(values.dtype)
            store_rows(total + wide(first) * WIDTH, rows * WIDTH, live, values, WIDTH)
        normed = values.to(tl.float32)
        if bias is not None:
            normed -= tl.sum(normed, 1, keep_dims=True) / WIDTH
            normed = tl.where(tl.arange(0, N)[None, :] < WIDTH, normed, 0.0)
        normed = rms_normalize(normed, load_run(weight, WIDTH, N)[None, :], eps, WIDTH)
        if bias is not None:
            normed += load_run(bias, WIDTH, N)[None, :]
        store_rows(out + wide(first) * WIDTH, rows * WIDTH, live, normed, WIDTH)


@TilePolicy
def norm_tiles(target: Target, dtype: torch.dtype, *, tokens: int, width: int) -> Tiles:
    """m whole rows."""
    return vector_tiles(target, width, tokens if target.vendor == "interpreter" else 16)


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _norm(x, weight, None, eps, residual)


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _norm(x, weight, bias, eps, residual)


def _norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    require_shape(x.shape, residual=residual)
    require_packed([width], weight=weight, bias=bias)
    out = x.new_empty(tokens, width)
    total = x if residual is None else x.new_empty(tokens, width)
    tiles = norm_tiles(x, tokens=tokens, width=width)
    tiles.launch(norm_kernel, ceil_div(tokens, tiles.m))(
        x, residual, weight, bias, out, total, tokens, eps,
        *leading_strides(x), *leading_strides(x if residual is None else residual), width, tiles.m, tiles.n,
    )
    return out, total
