"""What a checkpoint's JSON files say about its quantisation.

Lists of ignored modules are unreliable, so they are not read: the loader asks the files about each matrix.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from kimi_triton.config.section import Section, read_section

COLUMN_STEP = 32  # a quantised expert is a multiple of this wide, as in kimi_kernels, which needs torch
MODELSLIM_FILE = "quant_model_description.json"
MODELOPT_FILE = "hf_quant_config.json"


class Encoding(NamedTuple):
    """How a matrix is quantised."""

    code: Literal["int4", "int8", "fp8", "fp4"]
    group: int = 0  # columns that share a scale; 0 for the whole row
    block_rows: int = 1  # rows that share it

    def __str__(self) -> str:
        name = "NVFP4" if self.code == "fp4" else self.code.upper()
        if self.block_rows > 1:
            return f"{name} in blocks of {self.block_rows}x{self.group}"
        return f"{name} in groups of {self.group}" if self.group else f"{name} per channel"


NVFP4 = Encoding("fp4", 16)
MODELSLIM_KINDS = {
    "W4A8_DYNAMIC": Encoding("int4"),
    **dict.fromkeys(("W8A8_DYNAMIC", "W8A8", "W8A8_MIX", "W8A16"), Encoding("int8")),
}


@dataclass(frozen=True)
class Quantization:
    method: Literal["compressed-tensors", "fp8", "modelopt", "modelslim"]
    encodings: tuple[Encoding, ...]  # every one that is declared
    experts: Mapping[int, Encoding] = field(hash=False)  # of routed experts, by layer; absent if unquantised
    is_rotated: bool = False  # the weights keep the residual stream in another basis than the original's


def read_quantization(
    root: Section, text: Section, folder: Path, moe_layers: frozenset[int]
) -> Quantization | None:
    owner = root if "quantization_config" in root else text
    if (folder / MODELSLIM_FILE).exists():  # its config.json may still describe the model it was made from
        return _read_modelslim(read_section(folder / MODELSLIM_FILE), moe_layers)
    if "quantization_config" in owner:
        stated = owner.section("quantization_config")
        method = stated.choice("quant_method", *READERS, required=True)
    elif (folder / MODELOPT_FILE).exists():
        stated, method = read_section(folder / MODELOPT_FILE).section("quantization"), "modelopt"
    else:
        return None
    encodings = READERS[method](stated)
    return Quantization(method, encodings, dict.fromkeys(moe_layers, encodings[0]))


def _read_compressed_tensors(stated: Section) -> tuple[Encoding, ...]:
    stated.choice("format", "pack-quantized", "int-quantized", "mixed-precision", required=True)
    stated.choice("kv_cache_scheme", None)
    stated.choice("transform_config", None, {})
    groups = stated.section("config_groups")
    if not groups.values:
        stated.refuse("config_groups", "at least one group")
    encodings = []
    # The first encoding is taken for the experts' until the files say otherwise.
    for group in sorted(map(groups.section, groups.values), key=_leaves_experts_out):
        group.choice("output_activations", None)
        weights = group.section("weights")
        weights.choice("type", "int")
        weights.choice("symmetric", True)
        weights.choice("actorder", None, False, "weight", "static")  # these leave the columns in order
        size = (
            weights.integer("group_size") if weights.choice("strategy", "group", "channel") == "group" else 0
        )
        encodings.append(
            Encoding("int4" if weights.choice("num_bits", 4, 8, required=True) == 4 else "int8", size)
        )
    return tuple(dict.fromkeys(encodings))


def _leaves_experts_out(group: Section) -> bool:
    return not re.search(r"(?<!shared_)experts", str(group.values.get("targets")))


def _read_fp8(stated: Section) -> tuple[Encoding, ...]:
    stated.choice("fmt", "e4m3")
    stated.choice("activation_scheme", "dynamic")
    stated.choice("weight_block_size", [128, 128], required=True)
    return (Encoding("fp8", 128, 128),)


def _read_modelopt(stated: Section) -> tuple[Encoding, ...]:
    stated.choice("quant_algo", "NVFP4", required=True)
    stated.choice("group_size", NVFP4.group)
    return (NVFP4,)


READERS = {"compressed-tensors": _read_compressed_tensors, "fp8": _read_fp8, "modelopt": _read_modelopt}


def _read_modelslim(stated: Section, moe_layers: frozenset[int]) -> Quantization:
    """The file gives every tensor's kind, beside a few settings."""
    stated.choice("group_size", 0)
    stated.section("metadata").choice("quarot", None)  # rotations that would have to be applied while running
    experts, encodings = {}, {}
    for name, kind in stated.values.items():
        if "." not in name or kind == "FLOAT":
            continue
        if not isinstance(kind, str) or kind not in MODELSLIM_KINDS:
            stated.refuse(name, f"FLOAT, {', '.join(MODELSLIM_KINDS)}")
        encodings[kind] = MODELSLIM_KINDS[kind]
        if name.endswith(".mlp.experts.0.up_proj.weight") and (layer := name.split(".")[-6]).isdecimal():
            experts[int(layer)] = encodings[kind]
    if "W4A8_DYNAMIC" in encodings:
        stated.choice("version", "1.0.0", required=True)  # earlier ones give each code a byte
    experts = {layer: encoding for layer, encoding in experts.items() if layer in moe_layers}
    is_rotated = "quarot" in stated.section("optional")
    return Quantization("modelslim", tuple(dict.fromkeys(encodings.values())), experts, is_rotated)
