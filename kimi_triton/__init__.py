"""An inference server for Kimi-K2.5 and its relatives. Importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kimi_triton.engine.params import SamplingParams
    from kimi_triton.llm import LLM

__all__ = ["LLM", "SamplingParams"]
_MODULES = {"LLM": "kimi_triton.llm", "SamplingParams": "kimi_triton.engine.params"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
