"""The two kinds of feed-forward block: one SwiGLU MLP, or a routed choice among many."""

import torch
from torch import Tensor, nn

from kimi_kernels import ExpertWeights, RoutingRule, SharedExpert
from kimi_kernels.expert_weights import Layout
from kimi_triton.config import MoEConfig
from kimi_triton.model.batch import Batch
from kimi_triton.model.layers import FusedLinear, Linear, Placement


class MLP(nn.Module):
    def __init__(self, place: Placement, hidden: int, width: int, bias: bool = False) -> None:
        super().__init__()
        self.ops = place.ops
        parts = {"gate_proj": width, "up_proj": width}
        self.gate_up_proj = FusedLinear(place, hidden, parts, tuple(parts) if bias else ())
        self.down_proj = Linear(place, width, hidden, bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down_proj(self.ops.swiglu(self.gate_up_proj(x)))


class Router(nn.Module):
    def __init__(self, place: Placement, hidden: int, config: MoEConfig) -> None:
        super().__init__()
        self.ops = place.ops
        self.rule = RoutingRule(
            config.top_k, config.scoring, config.normalize, config.scale, config.groups, config.top_groups
        )
        self.weight = place.parameter(config.num_experts, hidden)
        self.e_score_correction_bias = (
            place.parameter(config.num_experts, dtype=torch.float32) if config.scoring == "sigmoid" else None
        )

    def forward(self, x: Tensor, num_live: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each token's expert ids and their weights."""
        return self.ops.route(x, self.weight, self.e_score_correction_bias, self.rule, num_live)


class Experts(nn.Module):
    """Every routed expert's two matrices, in the order that the backend reads them."""

    def __init__(self, place: Placement, hidden: int, config: MoEConfig, int4: bool) -> None:
        super().__init__()
        layout: Layout = place.ops.int4_layout(place.device) if int4 else "dense"
        count, width = config.num_experts, config.width
        self.gate_up = ExpertWeights.empty(layout, count, 2 * width, hidden, place.dtype, place.device)
        self.down = ExpertWeights.empty(layout, count, hidden, width, place.dtype, place.device)
        # As buffers they are counted and filled with the module's other tensors.
        for name, weights in (("gate_up", self.gate_up), ("down", self.down)):
            self.register_buffer(f"{name}_values", weights.values)
            self.register_buffer(f"{name}_scales", weights.scales)


class MoE(nn.Module):
    def __init__(self, place: Placement, hidden: int, config: MoEConfig, int4: bool) -> None:
        super().__init__()
        self.ops = place.ops
        self.gate = Router(place, hidden, config)
        self.experts = Experts(place, hidden, config, int4)
        self.shared_experts = MLP(place, hidden, config.shared_width) if config.shared_width else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ids, weights = self.gate(x, batch.num_live)
        mlp = self.shared_experts
        shared = None if mlp is None else SharedExpert(mlp.gate_up_proj.weight, mlp.down_proj.weight)
        return self.ops.moe(x, ids, weights, self.experts.gate_up, self.experts.down, shared=shared)
