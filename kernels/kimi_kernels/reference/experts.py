"""SwiGLU and the mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_kernels.expert_weights import INT4_GROUP, ExpertWeights, Layout
from kimi_kernels.records import SharedExpert


def int4_layout(device: torch.device) -> Layout:
    """The order in which `moe` wants INT4 weights on this device."""
    return "int4"


def swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) * up in fp32, for [tokens, 2 * width] with the gate first."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    shared: SharedExpert | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, plus the shared expert: [tokens, hidden].

    ids and weights are contiguous [tokens, top_k]; a negative id is skipped. gate_up's matrices are
    [2 * width, hidden] with the gate rows first, and down's are [hidden, width].
    """
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        hidden = swiglu(F.linear(x[tokens], _matrix(gate_up, expert)))
        total.index_add_(0, tokens, F.linear(hidden, _matrix(down, expert)) * weights[tokens, choices, None])
    if shared is not None:
        total += F.linear(swiglu(F.linear(x, shared.gate_up)), shared.down)
    return total.to(x.dtype)


def _matrix(weights: ExpertWeights, expert: int) -> Tensor:
    """One expert's [rows, columns]. An INT4 expert is expanded only while it is in use."""
    values, scales = weights.read(expert)
    if scales is None:
        return values
    octets = values.contiguous().view(torch.uint8)  # torch_npu's shifts do not broadcast
    codes = (
        torch.stack((octets & 15, octets // 16), dim=-1).view(weights.rows, -1, INT4_GROUP).to(scales.dtype)
    )
    return ((codes - 8) * scales[..., None]).flatten(1)
