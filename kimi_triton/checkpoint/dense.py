"""Unquantised tensors, and the record by which every format says where a stored tensor goes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from kimi_kernels import ExpertWeights

FLOATS = ("BF16", "F16", "F32")


class Target(NamedTuple):
    """What a stored tensor must look like, and how it is written into the model."""

    shape: tuple[int, ...]
    dtypes: tuple[str, ...]
    write: Callable[[Tensor], object]


def parameter_target(parameter: Tensor) -> Target:
    return Target(tuple(parameter.shape), FLOATS, parameter.copy_)


def expert_targets(name: str, weights: ExpertWeights, expert: int, rows: range) -> dict[str, Target]:
    """The tensors of the projection `name`, which fills `rows` of one expert."""
    write = partial(weights.write_values, expert, first_row=rows.start)
    return {f"{name}.weight": Target((len(rows), weights.columns), FLOATS, write)}
