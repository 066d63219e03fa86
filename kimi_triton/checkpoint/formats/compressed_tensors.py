"""compressed-tensors' symmetric integers, with a scale for each row or each group of its columns."""

import torch
from torch import Tensor

from kimi_kernels.codes import BITS
from kimi_triton.checkpoint.formats.scheme import FLOATS, Header, Matrix, Packed, Scheme, covering
from kimi_triton.config.quantization import Encoding
from kimi_triton.errors import StartupError

SPARE = ()


class IntQuantized(Scheme):
    """`weight` is int8."""

    unused = ("input_scale", "input_zero_point")

    def headers(self, matrix: Matrix) -> dict[str, Header]:
        groups = -(-matrix.columns // (self.encoding.group or matrix.columns))
        return self._value_headers(matrix) | {"weight_scale": Header((matrix.rows, groups), FLOATS)}

    def read(self, matrix: Matrix, rows: range, columns: range) -> Packed:
        values = self._read_values(matrix, rows, columns)
        if group := self.encoding.group:
            return Packed(values, scales=matrix.read("weight_scale", rows, covering(columns, group)))
        return Packed(values, factors=matrix.read("weight_scale", rows)[:, 0].float())

    def _value_headers(self, matrix: Matrix) -> dict[str, Header]:
        return {"weight": Header((matrix.rows, matrix.columns), ("I8",))}

    def _read_values(self, matrix: Matrix, rows: range, columns: range) -> Tensor:
        return matrix.read("weight", rows, columns).view(torch.uint8) ^ 128


class PackQuantized(IntQuantized):
    """`weight_packed` holds offset codes in int32 words, lowest first, and `weight_shape` the matrix's shape."""

    def _value_headers(self, matrix: Matrix) -> dict[str, Header]:
        words = -(-matrix.columns * BITS[self.encoding.code] // 32)
        return {
            "weight_packed": Header((matrix.rows, words), ("I32",)),
            "weight_shape": Header((2,), ("I32", "I64")),
        }

    def _read_values(self, matrix: Matrix, rows: range, columns: range) -> Tensor:
        if (stated := matrix.read("weight_shape").tolist()) != (shape := [matrix.rows, matrix.columns]):
            raise StartupError(
                f"Tensor {matrix.name}.weight_shape says {stated}, but the config gives {shape}."
            )
        return matrix.read("weight_packed", rows, covering(columns, 32 // BITS[self.encoding.code]))


def recognise(matrix: Matrix, encodings: tuple[Encoding, ...]) -> Scheme | None:
    """The declared encoding whose shapes these are, or failing that the first, to be refused."""
    schemes: list[Scheme] = []
    if matrix.stored("weight_packed"):
        schemes = [PackQuantized(each) for each in encodings]
    elif matrix.has("weight", "I8"):
        schemes = [IntQuantized(each) for each in encodings if each.code == "int8"]

    def misfits(scheme: Scheme) -> int:
        found = ((matrix.stored(part), header) for part, header in scheme.headers(matrix).items())
        return sum(stored is None or stored.shape != header.shape for stored, header in found)

    return schemes[0] if len(schemes) == 1 else min(schemes, key=misfits, default=None)
