"""How a launch is cut into tiles: a pure function of the shape and the device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kimi_kernels.target import Target, target_of


@dataclass(frozen=True)
class Tiles:
    """One configuration of one kernel. Each policy says what m, n and k count."""

    m: int = 1
    n: int = 1
    k: int = 1
    splits: int = 1  # pieces that a reduction is cut into, across programs
    swap: bool = False  # compute the transposed product, so that the long side meets Hopper's 64-row wgmma
    warps: int = 0  # 0 where the compiler takes no such options, as on Ascend
    stages: int = 1
    programs: int = 0  # most programs in the grid; 0 gives every tile its own

    def launch(self, kernel: Any, work: int) -> Callable[..., Any]:
        """Bind `kernel`, which loops over `work` tiles, to its grid."""
        grid = (max(1, min(work, self.programs or work)),)
        if not self.warps:
            return kernel[grid]
        return functools.partial(kernel[grid], num_warps=self.warps, num_stages=self.stages)


class TilePolicy:
    """Wraps `heuristic(target, dtype, **shape) -> Tiles`.

    `tokens` is rounded up to a power of two first, so that a server meets only a few variants of a kernel.
    """

    def __init__(self, heuristic: Callable[..., Tiles]) -> None:
        self.name = heuristic.__name__.removesuffix("_tiles")
        self.heuristic = functools.cache(heuristic)

    def __call__(self, like: torch.Tensor, **shape: int) -> Tiles:
        if "tokens" in shape:
            shape["tokens"] = power_of_two(shape["tokens"])
        return self.heuristic(target_of(like.device), like.dtype, **shape)


def power_of_two(size: int, least: int = 1) -> int:
    """The smallest power of two that holds `size`, and is at least `least`."""
    return max(least, 1 << max(0, size - 1).bit_length())


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def vector_tiles(target: Target, width: int, most_rows: int = 1 << 30, split_rows: bool = False) -> Tiles:
    """m rows by n columns for a kernel with no matmul. Only with `split_rows` may n be less than `width`."""
    # Elements to a tile: 16 bytes a thread on a GPU, and on Ascend what fits beside its fp32 temporaries.
    budget = {"ascend": 4096, "interpreter": 1 << 16}.get(target.vendor, 1024)
    n = min(power_of_two(width), budget) if split_rows else power_of_two(width)
    m = max(1, min(budget // n, power_of_two(most_rows)))
    if target.is_ascend:
        return Tiles(m, n, programs=2 * target.cores)
    return Tiles(m, n, warps=max(1, min(16, m * n // 256)))


def matrix_tiles(
    target: Target, m: int, n: int, k: int = 1, warps: int = 4, stages: int = 2, **rest: Any
) -> Tiles:
    """Tiles for a kernel with a matmul: Ascend gets one program per cube core and no GPU options."""
    if target.is_ascend:
        return Tiles(m, n, k, **{"programs": target.cores, **rest})
    return Tiles(m, n, k, warps=warps, stages=stages, **rest)
