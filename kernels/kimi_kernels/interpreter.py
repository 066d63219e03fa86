"""Runs the kernels on a CPU, in Triton's interpreter, with its faults corrected.

The interpreter stores bf16 as uint16 and computes on the bits, truncates when it narrows to bf16, and cannot
take a loop bound from a tensor under NumPy 2.4. It checks logic, and says nothing about speed.
"""

import dataclasses
import functools
import os
import sys
from typing import Any

import numpy as np
import torch

from kimi_kernels.backend import BackendError


@functools.cache
def enable() -> None:
    """Interpret every kernel defined from now on. The process can no longer compile."""
    if "kimi_kernels.ops" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise BackendError(
            "The kernels are already loaded for a device, so they cannot run on the CPU in this process: "
            "call load_backend before importing kimi_kernels.ops."
        )
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    _correct_bf16(interpreter)
    _correct_integers(interpreter)
    _correct_nested_calls(interpreter)
    # Overflow checks assert only in debug builds, yet make up most of the cost of integer arithmetic.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _correct_bf16(interpreter: Any) -> None:
    tl, builder, handle = interpreter.tl, interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def widened(value: Any) -> Any:
        if not value.dtype.scalar.is_bf16():
            return value
        return handle(np.left_shift(value.data, 16, dtype=np.uint32).view(np.float32), tl.float32)

    def rounded(numbers: Any) -> Any:
        bits = torch.from_numpy(np.array(numbers, np.float32, ndmin=1)).bfloat16().view(torch.uint16)
        return handle(bits.numpy(), tl.bfloat16)

    def cast_through_fp32(self: Any, value: Any, to: Any) -> Any:
        return rounded(widened(value).data) if to.scalar.is_bf16() else cast(self, widened(value), to)

    def binary_through_fp32(self: Any, left: Any, right: Any, operation: Any) -> Any:
        result = binary(self, widened(left), widened(right), operation)
        is_number = result.data.dtype != np.bool_
        return rounded(result.data) if is_number and left.dtype.scalar.is_bf16() else result

    builder.cast_impl = cast_through_fp32
    builder.binary_op = binary_through_fp32
    builder.get_bf16 = lambda self, number: rounded(number)
    builder.create_dot = lambda self, left, right, *rest: dot(self, widened(left), widened(right), *rest)


def _correct_integers(interpreter: Any) -> None:
    prepare = interpreter._patch_lang_tensor

    def prepare_with_index(tensor: Any, *rest: Any) -> None:
        prepare(tensor, *rest)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = prepare_with_index
    # Constant arguments arrive as plain ints here, but shapes as constexprs.
    constexpr = interpreter.tl.constexpr
    constexpr.__rmod__ = lambda self, other: constexpr(other % self.value)


def _correct_nested_calls(interpreter: Any) -> None:
    from triton.runtime.jit import JITFunction

    # Every nested call would scan the whole language module again, which is most of a small kernel's time.
    prepare, run = interpreter._patch_lang, interpreter.GridExecutor.__call__
    prepared: set[int] = set()  # modules' globals, during one launch

    def prepare_once(function: Any) -> Any:
        if id(function.__globals__) in prepared:
            return None
        prepared.add(id(function.__globals__))
        return prepare(function)

    def run_quietly(self: Any, *args: Any, **kwargs: Any) -> Any:
        prepared.clear()
        with np.errstate(all="ignore"):  # a device overflows to inf without a word
            return run(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = prepare_once, run_quietly
    # Triton's own library stays uninterpreted if it was imported earlier, as transformers does.
    interpreted = functools.cache(interpreter.InterpretedFunction)
    JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)
