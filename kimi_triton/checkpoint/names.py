"""The published name of every tensor that a model needs, and its place in the fused parameters."""

from collections.abc import Iterator

from kimi_triton.checkpoint import dense, int4
from kimi_triton.checkpoint.dense import Target, parameter_target
from kimi_triton.config import ModelConfig
from kimi_triton.model import Model
from kimi_triton.model.feed_forward import Experts
from kimi_triton.model.layers import FusedLinear


def published_name(config: ModelConfig, path: str) -> str:
    """A checkpoint's name for a path within `Model`."""
    if path.startswith(("vision_tower", "mm_projector")):
        return path
    prefix = "" if config.vision is None else "language_model."
    return prefix + (path if path.startswith("lm_head") else f"model.{path}")


def unused_prefixes(config: ModelConfig) -> tuple[str, ...]:
    """What checkpoints store and serving has no use for: rotary frequencies and multi-token prediction."""
    layers = range(config.num_layers + config.num_draft_layers)
    paths = [f"layers.{layer}.self_attn.rotary_emb.inv_freq" for layer in layers[: config.num_layers]]
    paths += [f"layers.{layer}." for layer in layers[config.num_layers :]]
    return tuple(published_name(config, path) for path in paths)


def expected_tensors(model: Model) -> dict[str, Target]:
    targets: dict[str, Target] = {}
    for path, module in model.named_modules():  # a tied head is not visited twice
        name = published_name(model.config, path)
        if isinstance(module, Experts):
            targets.update(_expert_targets(name, module))
        elif isinstance(module, FusedLinear):
            targets.update(_fused_targets(name.rpartition(".")[0], module))
        else:
            for key, parameter in module.named_parameters(name, recurse=False):
                targets[key] = parameter_target(parameter)
    return targets


def _fused_targets(parent: str, linear: FusedLinear) -> Iterator[tuple[str, Target]]:
    start = 0
    for part, rows in linear.parts.items():
        yield f"{parent}.{part}.weight", parameter_target(linear.weight[start : start + rows])
        if linear.bias is not None and part in linear.biased:
            yield f"{parent}.{part}.bias", parameter_target(linear.bias[start : start + rows])
        start += rows


def _expert_targets(name: str, experts: Experts) -> Iterator[tuple[str, Target]]:
    gate_up, down = experts.gate_up, experts.down
    targets = dense.expert_targets if down.layout == "dense" else int4.expert_targets
    projections = {
        "gate_proj": (gate_up, range(down.columns)),
        "up_proj": (gate_up, range(down.columns, gate_up.rows)),
        "down_proj": (down, range(down.rows)),
    }
    for expert in range(down.num_experts):
        for projection, (weights, rows) in projections.items():
            yield from targets(f"{name}.{expert}.{projection}", weights, expert, rows).items()
