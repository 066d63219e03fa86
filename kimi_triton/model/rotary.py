"""Rotary tables: fp32 [positions, 2, width / 2], each position's cosines and then its sines.

Angles are fp32 products, as in the models' own code. Exact ones would differ from them by up to 0.02 radians
at the end of a 256K context.
"""

import torch
from torch import Tensor

from kimi_triton.config import RopeConfig


def frequencies(width: int, base: float, device: torch.device) -> Tensor:
    """Radians per position for each of the width / 2 pairs."""
    return 1 / base ** (torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)


def text_table(rope: RopeConfig, num_positions: int, device: torch.device) -> Tensor:
    if device.type == "meta":  # arithmetic there imports torch's compiler, which adds seconds to every start
        return torch.empty(num_positions, 2, rope.width // 2, dtype=torch.float32, device=device)
    plain = frequencies(rope.width, rope.base, device)
    slowed = torch.tensor(rope.slowed_shares, dtype=torch.float32, device=device)
    blended = plain * (1 - slowed) + plain / rope.factor * slowed
    return _table(torch.arange(num_positions, device=device)[:, None] * blended).mul_(rope.amplitude)


def grid_table(rows: int, columns: int, width: int, base: float, device: torch.device) -> Tensor:
    """For patches in row-major order: even pairs turn with the patch's column, odd pairs with its row."""
    per_axis = frequencies(width // 2, base, device)
    by_column = torch.arange(columns, device=device)[None, :, None] * per_axis
    by_row = torch.arange(rows, device=device)[:, None, None] * per_axis
    return _table(torch.stack(torch.broadcast_tensors(by_column, by_row), dim=-1).view(rows * columns, -1))


def _table(angles: Tensor) -> Tensor:
    return torch.stack((angles.cos(), angles.sin()), dim=1)
