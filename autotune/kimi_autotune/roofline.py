"""Draws timed kernels against the device's two limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Point:
    operation: str
    label: str
    bytes: int
    flops: int
    seconds: float


def draw_roofline(
    points: Sequence[Point], bytes_per_second: float, flops_per_second: float, title: str, path: Path
) -> None:
    raise NotImplementedError
