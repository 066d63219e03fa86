"""compressed-tensors' `pack-quantized` INT4: eight codes in an int32, and a scale for every 32 columns."""

from functools import partial

from torch import Tensor

from kimi_kernels import INT4_GROUP, ExpertWeights
from kimi_triton.checkpoint.dense import FLOATS, Target
from kimi_triton.errors import StartupError


def expert_targets(name: str, weights: ExpertWeights, expert: int, rows: range) -> dict[str, Target]:
    """The tensors of the projection `name`, which fills `rows` of one expert."""
    write_values = partial(weights.write_values, expert, first_row=rows.start)
    write_scales = partial(weights.write_scales, expert, first_row=rows.start)
    check_shape = partial(_check_shape, name, [len(rows), weights.columns])
    return {
        f"{name}.weight_packed": Target((len(rows), weights.columns // 8), ("I32",), write_values),
        f"{name}.weight_scale": Target((len(rows), weights.columns // INT4_GROUP), FLOATS, write_scales),
        f"{name}.weight_shape": Target((2,), ("I32", "I64"), check_shape),
    }


def _check_shape(name: str, expected: list[int], stated: Tensor) -> None:
    if stated.tolist() != expected:
        raise StartupError(
            f"Tensor {name}.weight_shape says {stated.tolist()}, but the config gives {expected}."
        )
