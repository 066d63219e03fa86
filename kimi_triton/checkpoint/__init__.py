"""From a folder or a hub id to a filled model. Only JSON and safetensors are read, and no code is run."""

from kimi_triton.checkpoint.hub import resolve_model
from kimi_triton.checkpoint.loader import check_fits, load_model

__all__ = ["check_fits", "load_model", "resolve_model"]
