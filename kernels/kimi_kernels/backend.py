"""Chooses between the Triton kernels and their PyTorch twins."""

import importlib
from types import ModuleType
from typing import TypeAlias

import torch

from kimi_kernels.errors import BackendError
from kimi_kernels.installation import require_triton
from kimi_kernels.target import target_of

# `kimi_kernels.ops` or `kimi_kernels.reference`. Its `NAME` is "triton" or "torch".
Backend: TypeAlias = ModuleType


def load_backend(name: str, device: torch.device | str) -> Backend:
    """Return the operations for `name`: "triton", "torch", or "auto" (Triton on any accelerator).

    "triton" on a CPU switches this process to Triton's interpreter for good.
    """
    device = torch.device(device)
    on_cpu = device.type == "cpu"
    if name not in ("auto", "triton", "torch"):
        raise BackendError(f"Unknown kernels {name!r}: choose auto, triton or torch.")
    if name == "torch" or (name == "auto" and on_cpu):
        return importlib.import_module("kimi_kernels.reference")
    require_triton(device.type)
    target_of(device)  # refuses an unknown chip, or a missing compiler, before any weight is loaded
    if on_cpu:
        importlib.import_module("kimi_kernels.interpreter").enable()
    return importlib.import_module("kimi_kernels.ops")
