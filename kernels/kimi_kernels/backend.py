"""Chooses between the Triton kernels and their PyTorch twins."""

import importlib
import importlib.util
from types import ModuleType
from typing import TypeAlias

import torch

# `kimi_kernels.ops` or `kimi_kernels.reference`. Its `NAME` is "triton" or "torch".
Backend: TypeAlias = ModuleType


class BackendError(RuntimeError):
    """The kernels that were asked for cannot run here. The message gives the cause and the cure."""


def load_backend(name: str, device: torch.device | str) -> Backend:
    """Return the operations for `name`: "triton", "torch", or "auto" (Triton on any accelerator).

    "triton" on a CPU switches this process to Triton's interpreter for good.
    """
    on_cpu = torch.device(device).type == "cpu"
    if name not in ("auto", "triton", "torch"):
        raise BackendError(f"Unknown kernels {name!r}: choose auto, triton or torch.")
    if name == "torch" or (name == "auto" and on_cpu):
        return importlib.import_module("kimi_kernels.reference")
    if importlib.util.find_spec("triton") is None:
        raise BackendError("Triton is not installed: install the extra `triton`, or pass --kernels torch.")
    if on_cpu:
        importlib.import_module("kimi_kernels.interpreter").enable()
    return importlib.import_module("kimi_kernels.ops")
