"""One projection of every routed expert, stacked, in the memory order that a backend reads fastest."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

INT4_GROUP = 32  # input columns that share a scale
NPU_BLOCK = 4 * INT4_GROUP  # input columns behind one run of int16 words

# Per expert, for an [N, K] matrix. An INT4 weight is (nibble - 8) * scale.
#   dense     values [N, K] in the model's dtype.
#   int4      compressed-tensors' order: values [N, K/8] int32, column k in nibble k % 8; scales [N, K/32].
#   int4-gpu  values [K/32, N, 4] int32, column 8j + 2c + e of a group in nibble j + 4e of word c, so that
#             each word unpacks into the registers of one tensor-core thread; scales [K/32, N].
#   int4-npu  values [K/128, 32, N] int16, column 32p + w of a block in nibble p of word w, so that a constant
#             shift yields a whole group; scales [K/32, N]. K is padded to a multiple of 128 with zero scales.
Layout = Literal["dense", "int4", "int4-gpu", "int4-npu"]


@dataclass(frozen=True)
class ExpertWeights:
    """`num_experts` matrices of [rows, columns]. Make it with `empty` and fill it with the two writes."""

    values: Tensor
    scales: Tensor | None
    layout: Layout
    rows: int
    columns: int

    @classmethod
    def empty(
        cls,
        layout: Layout,
        num_experts: int,
        rows: int,
        columns: int,
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> Self:
        """Allocate without filling. `dtype` is that of the activations, and of INT4 scales."""

        def stack(element: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(num_experts, *shape, dtype=element, device=device)

        if layout == "dense":
            return cls(stack(dtype, rows, columns), None, layout, rows, columns)
        if columns % INT4_GROUP:
            raise ValueError(f"INT4 matrices need a multiple of {INT4_GROUP} columns, not {columns}.")
        groups, blocks = columns // INT4_GROUP, -(-columns // NPU_BLOCK)
        if layout == "int4":
            values, scales = stack(torch.int32, rows, columns // 8), stack(dtype, rows, groups)
        elif layout == "int4-gpu":
            values, scales = stack(torch.int32, groups, rows, 4), stack(dtype, groups, rows)
        elif layout == "int4-npu":
            values, scales = stack(torch.int16, blocks, INT4_GROUP, rows), stack(dtype, 4 * blocks, rows)
        else:
            raise ValueError(f"Unknown expert weight layout {layout!r}.")
        return cls(values, scales, layout, rows, columns)

    @property
    def num_experts(self) -> int:
        return self.values.shape[0]

    def write_values(self, expert: int, values: Tensor, first_row: int = 0) -> None:
        """Store rows of one expert, given as a checkpoint holds them (the `dense` or `int4` order)."""
        rows = slice(first_row, first_row + len(values))
        values = values.to(self.values.device)
        if self.layout == "int4-gpu":
            by_word = _nibbles(values, 8).view(len(values), -1, 4, 4, 2).permute(1, 0, 3, 4, 2)  # g n c e j
            self.values[expert, :, rows] = _words(by_word.flatten(3), torch.int32)
        elif self.layout == "int4-npu":
            codes = pad(_nibbles(values, 8).flatten(1), (0, -self.columns % NPU_BLOCK))
            by_word = codes.view(len(values), -1, 4, INT4_GROUP).permute(1, 3, 0, 2)  # block w n p
            self.values[expert, :, :, rows] = _words(by_word, torch.int16)
        else:
            self.values[expert, rows] = values

    def write_scales(self, expert: int, scales: Tensor, first_row: int = 0) -> None:
        """Store the [rows, columns / 32] scales that go with `write_values`."""
        if self.scales is None:
            raise ValueError("Dense expert weights have no scales.")
        rows = slice(first_row, first_row + len(scales))
        if self.layout == "int4":
            self.scales[expert, rows] = scales
        else:
            self.scales[expert, :, rows] = pad(scales, (0, self.scales.shape[1] - scales.shape[1])).T

    def read(self, expert: int) -> tuple[Tensor, Tensor | None]:
        """One expert's values and scales in the checkpoint's order: the inverse of the two writes."""
        values = self.values[expert]
        if self.scales is None:
            return values, None
        if self.layout == "int4":
            return values, self.scales[expert]
        if self.layout == "int4-gpu":
            codes = _nibbles(values, 8).unflatten(3, (2, 4)).permute(1, 0, 4, 2, 3)  # n g j c e
        else:
            codes = _nibbles(values, 4).permute(2, 0, 3, 1)  # n block p w
        codes = codes.flatten(1)[:, : self.columns].unflatten(1, (-1, 8))
        return _words(codes, torch.int32), self.scales[expert, : self.columns // INT4_GROUP].T


def _nibbles(words: Tensor, per_word: int) -> Tensor:
    """[...] words to [..., per_word] uint8 codes, lowest nibble first. All our devices are little-endian."""
    octets = words.contiguous().view(torch.uint8)
    return torch.stack((octets & 15, octets // 16), dim=-1).view(*words.shape, per_word)


def _words(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes[..., 0::2] + codes[..., 1::2] * 16).contiguous().view(dtype).squeeze(-1)
