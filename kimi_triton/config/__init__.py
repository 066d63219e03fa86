"""A model's typed description, read from its JSON files. Nothing here imports torch or transformers."""

from kimi_triton.config.reading import load_model_config
from kimi_triton.config.rope import RopeConfig
from kimi_triton.config.shapes import GQAConfig, MLAConfig, ModelConfig, MoEConfig, VisionConfig
from kimi_triton.config.split import Split

__all__ = [
    "GQAConfig",
    "MLAConfig",
    "MoEConfig",
    "ModelConfig",
    "RopeConfig",
    "Split",
    "VisionConfig",
    "load_model_config",
]
