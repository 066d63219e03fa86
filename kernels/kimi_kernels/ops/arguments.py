"""The launchers' checks. A kernel trusts its arguments, so a wrong shape would read other memory silently."""

from collections.abc import Sequence

import torch
from torch import Tensor

ANY = -1


def leading_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of all axes but the last, which the kernels read as one run."""
    if tensor.stride(-1) != 1 and tensor.shape[-1] != 1:
        raise ValueError(f"The last axis must be contiguous, but the strides are {tensor.stride()}.")
    return tensor.stride()[:-1]


def require_shape(shape: Sequence[int], **tensors: Tensor | None) -> None:
    """`shape` may hold ANY."""
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.dim() != len(shape) or any(0 <= a != b for a, b in zip(shape, tensor.shape, strict=True)):
            wanted = ", ".join("any" if size < 0 else str(size) for size in shape)
            raise ValueError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}.")


def require_packed(shape: Sequence[int], **tensors: Tensor | None) -> None:
    """That shape, and contiguous."""
    require_shape(shape, **tensors)
    for name, tensor in tensors.items():
        if tensor is not None and not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, but its strides are {tensor.stride()}.")


def require_indices(shape: Sequence[int], **tensors: Tensor | None) -> None:
    """That shape, contiguous, and int32."""
    require_packed(shape, **tensors)
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype != torch.int32:
            raise ValueError(f"{name} must be int32, not {tensor.dtype}.")


def page_size_of(cache: Tensor) -> int:
    if cache.shape[2] % 16:
        raise ValueError(f"The page size must be a multiple of 16, not {cache.shape[2]}.")
    return cache.shape[2]
