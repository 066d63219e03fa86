"""The smallest modules. Their parameters are allocated empty, for the loader to fill."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_kernels import Backend
from kimi_triton.collectives import Groups


@dataclass(frozen=True)
class Placement:
    """Which kernels a module calls, where its parameters live, and which ranks it works with."""

    ops: Backend
    dtype: torch.dtype
    device: torch.device
    groups: Groups

    def parameter(self, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
        empty = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return nn.Parameter(empty, requires_grad=False)


class Weight(nn.Module):
    """A parameter that its owner hands to a kernel or looks rows up in."""

    def __init__(self, place: Placement, *shape: int) -> None:
        super().__init__()
        self.weight = place.parameter(*shape)


class Linear(nn.Module):
    def __init__(self, place: Placement, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = place.parameter(outputs, inputs)
        self.bias = place.parameter(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class FusedLinear(Linear):
    """Projections of one input, stacked. `parts` gives each one's rows, under its name in a checkpoint."""

    def __init__(
        self, place: Placement, inputs: int, parts: dict[str, int], biased: tuple[str, ...] = ()
    ) -> None:
        super().__init__(place, inputs, sum(parts.values()), bool(biased))
        self.parts, self.biased = parts, biased
        if self.bias is not None:
            self.bias.zero_()  # for the parts that have none


class RMSNorm(nn.Module):
    def __init__(self, place: Placement, width: int, eps: float) -> None:
        super().__init__()
        self.ops, self.eps = place.ops, eps
        self.weight = place.parameter(width)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return (norm(x + residual), x + residual)."""
        return self.ops.rms_norm(x, self.weight, self.eps, residual)


class LayerNorm(nn.Module):
    def __init__(self, place: Placement, width: int, eps: float) -> None:
        super().__init__()
        self.ops, self.eps = place.ops, eps
        self.weight, self.bias = place.parameter(width), place.parameter(width)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return (norm(x + residual), x + residual)."""
        return self.ops.layer_norm(x, self.weight, self.bias, self.eps, residual)
