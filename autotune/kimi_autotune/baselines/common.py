"""The steps around a kernel that several peers need alike."""

from collections.abc import Callable

import torch
from torch import Tensor

from kimi_kernels.records import DecodePlan

Timed = Callable[[], Tensor]
Preparers = dict[str, Callable[..., Timed]]


def whole_key(key: Tensor, shared_key: Tensor | None) -> Tensor:
    """Keys with MLA's rotary columns copied into every head."""
    if shared_key is None:
        return key
    return torch.cat((key, shared_key[:, None].expand(-1, key.shape[1], -1)), dim=-1)


def value_projection(value_up: Tensor) -> Callable[[Tensor], Tensor]:
    """One batched GEMM from [tokens, heads, latent] to [tokens, heads, value width]."""
    matrices = value_up.contiguous().mT
    return lambda latent: torch.bmm(latent.transpose(0, 1), matrices).transpose(0, 1)


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Logits kept in fp32, since rounding them changes which experts win."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return x.float() @ weight.float().T


def padding_rows(tokens: int, num_live: Tensor | None) -> Tensor | None:
    """Which rows are padding, or None if none is."""
    if num_live is None or int(num_live) >= tokens:
        return None
    return torch.arange(tokens, device=num_live.device) >= num_live


def decode_starts(query: Tensor, plan: DecodePlan) -> Tensor:
    """Each decoding request's first query row, and then the total."""
    step = len(query) // len(plan.lengths)
    return torch.arange(0, len(query) + 1, step, dtype=torch.int32, device=query.device)
