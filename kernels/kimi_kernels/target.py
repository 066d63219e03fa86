"""What a tile policy may know about a device."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Target:
    vendor: Literal["nvidia", "amd", "ascend", "interpreter"]
    arch: str
    cores: int  # multiprocessors, compute units, or Ascend's cube cores (it has twice as many vector cores)
    fast_memory: int  # bytes of shared memory, or of Ascend's unified buffer, that one program may use

    @property
    def is_ascend(self) -> bool:
        return self.vendor == "ascend"

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm_90"


TARGETS = {
    target.arch: target
    for target in (
        Target("nvidia", "sm_80", cores=108, fast_memory=163 * 1024),
        Target("nvidia", "sm_90", cores=132, fast_memory=227 * 1024),
        Target("nvidia", "sm_100", cores=148, fast_memory=227 * 1024),
        Target("amd", "gfx942", cores=304, fast_memory=64 * 1024),
        Target("ascend", "ascend910b", cores=24, fast_memory=192 * 1024),
    )
}
# The interpreter pays for each program and each instruction, hardly for their size.
INTERPRETER = Target("interpreter", "interpreter", cores=2, fast_memory=1 << 30)

_forced: list[Target] = []


@contextmanager
def use_target(target: Target) -> Iterator[None]:
    """Choose tiles, grids and weight packing as for `target`, wherever the tensors are."""
    _forced.append(target)
    try:
        yield
    finally:
        _forced.pop()


def target_of(device: torch.device) -> Target:
    return _forced[-1] if _forced else _detect(device)


@functools.cache
def _detect(device: torch.device) -> Target:
    if device.type in ("cpu", "meta"):
        return INTERPRETER
    import triton

    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(
        driver.get_current_device() if device.index is None else device.index
    )
    arch = driver.get_current_target().arch
    cores, memory = properties["multiprocessor_count"], properties["max_shared_mem"]
    if torch.version.hip:
        return Target("amd", arch, cores, memory)
    return Target("nvidia", f"sm_{arch}", cores, memory)
