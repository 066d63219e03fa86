"""Checkpoints in each quantised format, each beside a plain one that holds the weights it stands for.

A quantiser takes a matrix and returns its stored tensors and their exact fp32 meaning. compressed-tensors packs
and unpacks its own; the others follow their exporters' layouts.
"""

import copy
import json
import re
from functools import partial

import pytest
import torch

from tests.support.checkpoints import random_tensors, tiny_deepseek, tiny_kimi, tiny_qwen3_moe, write_shards

EXPERTS, MLPS, ATTENTION = r"\.experts\.", r"\.mlp\.(.*_proj|fc\d)", r"\.self_attn\..*proj"
FP8_CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
NVFP4_CONFIG = {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_scheme": {"num_bits": 8}}


def integer_weights(bits, group):
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return {"type": "int", "num_bits": bits, "symmetric": True, **strategy}


def by_compressed_tensors(weight, bits, group, layout):
    library = pytest.importorskip("compressed_tensors")
    scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=integer_weights(bits, group))
    compressor = library.BaseCompressor.get_value_from_registry(layout)
    scale = (
        weight.unflatten(1, (-1, group or weight.shape[1])).abs().amax(-1) / (2 ** (bits - 1) - 0.5)
    ).bfloat16()
    stored = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
    return stored, compressor.decompress(stored | {"weight_scale": scale.float()}, scheme)["weight"]


def block_fp8(weight):
    codes, exact = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty([-(-size // 128) for size in weight.shape])
    for row in range(scales.shape[0]):
        for column in range(scales.shape[1]):
            block = slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128)
            # Far apart, so that a neighbour's scale would show.
            scales[row, column] = scale = weight[block].abs().max() / 448 * (1 + (2 * row + column) % 5)
            codes[block] = weight[block] / scale
            exact[block] = codes[block].float() * scale
    return {"weight": codes, "weight_scale_inv": scales}, exact


def nvfp4(weight):
    magnitudes, groups = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), weight.unflatten(1, (-1, 16))
    overall = weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1) / 6 / overall).clamp(max=448).to(torch.float8_e4m3fn)
    step = scales.float()[..., None] * overall
    nearest = ((groups / step).abs()[..., None] - magnitudes).abs().argmin(-1)
    codes = (nearest + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    stored = {
        "weight": codes[:, 0::2] | codes[:, 1::2] << 4,
        "weight_scale": scales,
        "weight_scale_2": overall,
        "input_scale": torch.tensor(0.01),
    }
    return stored, (magnitudes[nearest] * groups.sign() * step).flatten(1)


def modelslim(weight, kind, int64_scale=False):
    scale = weight.abs().amax(1, keepdim=True) / (7.5 if kind == "W4A8_DYNAMIC" else 127)
    codes = (weight / scale).round().clamp(max=7 if kind == "W4A8_DYNAMIC" else 127).to(torch.int8)
    stored = {"weight": codes, "weight_scale": scale, "weight_offset": 0 * scale}
    if kind == "W4A8_DYNAMIC":
        stored |= {
            "weight": codes[0::2] & 15 | codes[1::2] << 4,
            "scale_bias": 8 * (codes * scale).sum(1, True),
        }
    elif kind == "W8A8":
        product = 0.03 * scale[:, 0]
        stored = {
            "weight": codes,
            "deq_scale": product.view(torch.int32).long() if int64_scale else product,
            "input_scale": torch.tensor([0.03]),
            "input_offset": torch.tensor([5.0]),
            "quant_bias": -5 * codes.sum(1, dtype=torch.int32),
        }
    return stored, codes * scale


def _quantize(folder, config, rules):
    """Write the plain checkpoint, and return the other's tensors with the pattern that made each."""
    stored, plain, patterns = {}, {}, {}
    for name, tensor in random_tensors(config).items():
        pattern = next((each for each in rules if tensor.dim() == 2 and re.search(each, name)), None)
        parts, plain[name] = (
            rules[pattern](tensor.float()) if pattern else ({name.split(".")[-1]: tensor}, tensor)
        )
        parts = {f"{name.rpartition('.')[0]}.{part}": each for part, each in parts.items()}
        stored, patterns = stored | parts, patterns | dict.fromkeys(parts, pattern)
    _write(folder / "plain", config, plain)
    return stored, patterns


def _write(folder, config, stored):
    write_shards(folder, stored)
    (folder / "config.json").write_text(json.dumps(config))


def write_compressed_tensors(folder, config, groups, layout="pack-quantized"):
    """`groups` maps a pattern to its bits and group size."""
    rules = {
        each: partial(by_compressed_tensors, bits=bits, group=size, layout=layout)
        for each, (bits, size) in groups.items()
    }
    stored, _ = _quantize(folder, config, rules)
    declared = {
        f"group_{index}": {"targets": [f"re:.*{pattern}"], "weights": integer_weights(*groups[pattern])}
        for index, pattern in enumerate(reversed(groups))
    }
    config = copy.deepcopy(config)
    stated = {"quant_method": "compressed-tensors", "format": layout, "config_groups": declared}
    config.get("text_config", config)["quantization_config"] = stated
    _write(folder / "quantised", config, stored)


def write_fp8(folder, config):
    stored, _ = _quantize(folder, config, {MLPS: block_fp8, ATTENTION: block_fp8})
    _write(folder / "quantised", config | {"quantization_config": FP8_CONFIG}, stored)


def write_nvfp4(folder, config, early=False):
    """An early export has other names for the layers, and its settings in a file of their own."""
    stored, _ = _quantize(folder, config, {r"\.mlp\..*_proj": nvfp4})
    stored["language_model.model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(1.0)
    if early:
        _write(
            folder / "quantised",
            config,
            {name.replace(".model.layers.", ".layers."): each for name, each in stored.items()},
        )
        settings = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
        (folder / "quantised" / "hf_quant_config.json").write_text(json.dumps(settings))
    else:
        _write(folder / "quantised", config | {"quantization_config": NVFP4_CONFIG}, stored)


def write_modelslim(folder, config, experts, int64_scale=False):
    kinds = {EXPERTS: experts, MLPS: "W8A8_DYNAMIC", r"\.self_attn\.(?!kv_b).*proj": "W8A8"}
    rules = {each: partial(modelslim, kind=kind, int64_scale=int64_scale) for each, kind in kinds.items()}
    stored, patterns = _quantize(folder, config, rules)
    _write(folder := folder / "quantised", config, stored)
    for file in list(folder.glob("model*")):
        if file.suffix == ".json":
            file.write_text(file.read_text().replace('"model-', '"quant_model_weights-'))
        file.rename(file.with_name(file.name.replace("model", "quant_model_weights")))
    described = {name: kinds.get(pattern, "FLOAT") for name, pattern in patterns.items()}
    settings = {
        "version": "1.0.0",
        "model_quant_type": "W8A8",
        "metadata": {},
        "group_size": 0,
        "optional": {},
    }
    (folder / "quant_model_description.json").write_text(json.dumps(described | settings))


# Two ranks cut every group of 48 or 64 columns and every FP8 block of these experts, and the MLP at an odd column.
SIZES = {"hidden_size": 192, "moe_intermediate_size": 192, "num_attention_heads": 2}
KIMI = tiny_kimi(quantization_config=None, n_routed_experts=3, intermediate_size=96, **SIZES)
DEEPSEEK = tiny_deepseek(n_routed_experts=4, n_group=1, topk_group=1, intermediate_size=150, **SIZES)
QWEN = tiny_qwen3_moe(num_experts=3, attention_bias=True, **SIZES)

# Each writes folder / "quantised" and folder / "plain". With it, the code that the experts keep.
FORMATS = {
    "int4-channel": (partial(write_compressed_tensors, config=DEEPSEEK, groups={MLPS: (4, 0)}), "int4"),
    "int4-group-48": (partial(write_compressed_tensors, config=KIMI, groups={EXPERTS: (4, 48)}), "int4"),
    "int4-and-int8": (
        partial(write_compressed_tensors, config=QWEN, groups={EXPERTS: (4, 64), ATTENTION: (8, 0)}),
        "int4",
    ),
    "int8-group-64": (partial(write_compressed_tensors, config=QWEN, groups={"_proj": (8, 64)}), "int8"),
    "int8-unpacked": (
        partial(
            write_compressed_tensors, config=QWEN, groups={"_proj|lm_head": (8, 0)}, layout="int-quantized"
        ),
        "int8",
    ),
    "fp8-deepseek": (partial(write_fp8, config=DEEPSEEK), "fp8"),
    "fp8-qwen": (partial(write_fp8, config=QWEN), "fp8"),
    "nvfp4": (partial(write_nvfp4, config=KIMI), "fp4"),
    "nvfp4-early": (partial(write_nvfp4, config=KIMI, early=True), "fp4"),
    "w4a8": (partial(write_modelslim, config=KIMI, experts="W4A8_DYNAMIC"), "int4"),
    "w8a8": (partial(write_modelslim, config=QWEN, experts="W8A8_DYNAMIC", int64_scale=True), "int8"),
}
